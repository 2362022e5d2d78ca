"""Recovery without gradient steps: fresh BatchNorm statistics and a closed-form refit."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..forward.copying import has_plain_weight
from ..forward.inputs import Inputs, cloned
from ..forward.logits import Logits
from ..forward.modes import batch_norms, head_inputs, measuring
from ..forward.outputs import agree, output_for
from ..forward.padding import mask_of, real_rows
from ..structure.branches import Branch, Structure
from ..structure.graph import Op
from ..structure.taps import tapped

_RIDGE = 1e-2  # As a share of the inputs' mean variance; it pulls towards the present weights.
_ROWS_PER_WEIGHT = 100  # More rows than this per unknown add time, not accuracy.
# Operations through which each of a layer's outputs reaches the sum scaled, shifted or moved.
_AFFINE = {"batch_norm", "mul", "mul_", "permute", "transpose", "view", "reshape", "flatten", "contiguous"}


def reestimate_batch_norm(model: nn.Module, batches: Sequence[Inputs]) -> None:
    norms = batch_norms(model)
    if not norms:
        return
    momenta = [norm.momentum for norm in norms]
    with measuring(model):
        for norm in norms:
            norm.reset_running_stats()
            norm.training, norm.momentum = True, None  # A plain mean over all batches.
        for inputs in batches:
            output_for(model, inputs)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum


def refit(
    model: nn.Module, structure: Structure, teacher: nn.Module, original: Structure, batches: Sequence[Inputs]
) -> Iterator[str]:
    """Refit each residual unit's last layer, in order, and then the head; yields each name when done.

    A unit takes over from the removed ones after it: ridge regression makes its sum match the
    teacher's stream where the next surviving unit starts. One with no such layer stays as it is.
    """
    with measuring(model), measuring(teacher):
        for name, branch in structure.branches.items():
            layer = _last_layer(model, structure, branch)
            if layer is not None and branch.reason is None:
                _refit_unit(
                    model, branch, layer, teacher, _last_taken_over(name, structure, original), batches
                )
            yield name
        if structure.graph.head:
            squashed = original.graph.squashed
            _refit_head(Logits(model, squashed), structure.graph.head, Logits(teacher, squashed), batches)
        yield "head"


def _last_layer(model: nn.Module, structure: Structure, branch: Branch) -> Op | None:
    op = branch.features
    while op.name in _AFFINE and sum(source.from_input for source in op.inputs) == 1:
        op = next(source for source in op.inputs if source.from_input)
    layer = model.get_submodule(op.module)
    plain_conv = type(layer) is nn.Conv2d and layer.groups == 1 and layer.padding_mode == "zeros"
    fits = (plain_conv and not isinstance(layer.padding, str)) or type(layer) is nn.Linear
    whole = math.prod(op.shape) == math.prod(branch.merge.shape) and structure.graph.calls[op.module] == 1
    return (
        op
        if fits and has_plain_weight(layer) and whole and op in branch.ops and not branch.is_dense
        else None
    )


def _last_taken_over(name: str, structure: Structure, original: Structure) -> Branch:
    names = list(original.branches)
    last = original.branches[name]
    for later in (original.branches[each] for each in names[names.index(name) + 1 :]):
        if later.name in structure.branches or later.is_dense or later.merge.shape != last.merge.shape:
            break
        last = later
    return last


class _ReachedError(Exception):
    """Ends a forward pass early."""


def _run_until(model: nn.Module, branch: Branch, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The branch's output and its shortcut."""
    found = []

    def stop(_branch: Branch, features: Tensor, stream: list[Tensor]) -> None:
        found.append((features, stream[0]))
        raise _ReachedError

    with suppress(_ReachedError), tapped(model, [branch], stop):
        output_for(model, inputs)
    return found[0]


def _refit_unit(
    model: nn.Module, branch: Branch, op: Op, teacher: nn.Module, goal: Branch, batches: Sequence[Inputs]
) -> None:
    layer = model.get_submodule(op.module)
    assert isinstance(layer, (nn.Conv2d, nn.Linear))
    after = model.get_submodule(op.consumers[0].module) if op.consumers[0].name == "batch_norm" else None
    seen: list[Tensor] = []

    def watch(_layer: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
        torch.set_grad_enabled(True)  # From here to the sum only.
        seen[:] = args[0], output.detach().requires_grad_()
        return seen[1].clone()

    regression = _Ridge()
    for inputs in batches:
        wanted = torch.add(*_run_until(teacher, goal, inputs))
        with layer.register_forward_hook(watch), torch.no_grad():
            features, shortcut = _run_until(model, branch, inputs)
        if features.numel() != wanted.numel():
            return  # The model works on smaller images than the teacher.
        # The branch output is `scale * z + shift` in some layout; two backward passes invert that.
        scale, pulled = (
            torch.autograd.grad(features, seen[1], direction, retain_graph=True)[0]
            for direction in (torch.ones_like(features), wanted - shortcut - features)
        )
        alive = scale.abs() > 1e-3 * scale.abs().max()
        pair = seen[0], torch.where(alive, pulled / scale.square(), 0)
        regression.add(*_as_rows(layer, *(real_rows(each, mask_of(inputs)) for each in pair)))
        if regression.rows > 4 * _ROWS_PER_WEIGHT * layer.weight[0].numel():
            break
    mean = getattr(after, "running_mean", None)
    shift = layer.bias.add_ if layer.bias is not None else mean.sub_ if mean is not None else None
    regression.apply(layer.weight, shift)


def _refit_head(student: Logits, path: str, teacher: Logits, batches: Sequence[Inputs]) -> None:
    regression, head = _Ridge(), student.model.get_submodule(path)
    if type(head) is not nn.Linear:
        return
    with head_inputs(student.model, path) as seen:
        for inputs in batches:
            own, wanted = (each(cloned(inputs))[..., -head.out_features :] for each in (student, teacher))
            if not agree(functional.linear(seen[-1], head.weight, head.bias), own):
                return  # The model goes on to scale its head's output, or to average it with another's.
            pair = seen.pop(), wanted - own
            regression.add(*_as_rows(head, *(real_rows(each, mask_of(inputs)) for each in pair)))
    regression.apply(head.weight, head.bias.add_ if head.bias is not None else None)


def _as_rows(layer: nn.Conv2d | nn.Linear, inputs: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(layer, nn.Conv2d):
        assert not isinstance(layer.padding, str)
        inputs = functional.unfold(inputs, layer.kernel_size, layer.dilation, layer.padding, layer.stride).mT
        outputs = outputs.flatten(2).mT
    return inputs.reshape(-1, inputs.shape[-1]), outputs.reshape(-1, outputs.shape[-1])


class _Ridge:
    """Accumulates the normal equations for a correction to a layer's weights."""

    def __init__(self) -> None:
        self.rows = 0
        self.sums: list[Tensor] = []

    def add(self, inputs: Tensor, errors: Tensor) -> None:
        terms = [inputs.T @ inputs, inputs.T @ errors, inputs.sum(0), errors.sum(0)]
        before = self.sums or [torch.zeros(())] * len(terms)
        self.sums = [total + term.double() for total, term in zip(before, terms, strict=True)]
        self.rows += len(inputs)

    def apply(self, weight: Tensor, shift: Callable[[Tensor], Tensor] | None) -> None:
        gram, cross, input_mean, error_mean = (total / self.rows for total in self.sums)
        if shift:
            gram, cross = gram - input_mean.outer(input_mean), cross - input_mean.outer(error_mean)
        # With few rows per unknown, lean harder on the weights that are there.
        ridge = (_RIDGE + len(gram) / self.rows) * gram.diagonal().mean()
        if not ridge > 0:
            return
        gram.diagonal().add_(ridge)
        correction = torch.linalg.solve(gram, cross)
        weight.add_(correction.T.reshape(weight.shape).to(weight.dtype))
        if shift:
            shift((error_mean - input_mean @ correction).to(weight.dtype))
