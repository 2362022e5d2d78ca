"""Cutting branches out of a model."""

import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NoReturn

from torch import nn

from ..errors import InputError
from ..forward.copying import copied
from ..forward.inputs import Inputs
from ..forward.modes import measuring
from .blocks import Blocks
from .branches import Branch, Structure
from .channels import channels_by_op, slice_inputs
from .graph import Op, function_name
from .leftovers import drop_leftovers
from .naming import remember
from .placeholders import NoChannels, replace_module, zeros_beside
from .program import Child, Guard, Method, Program, PrunedForward, Ref, Step, slots_in
from .recording import RandomPathError, UnrecordableError


def cut_out(
    model: nn.Module, structure: Structure, branches: Collection[Branch], example: Inputs
) -> nn.Module:
    """A copy of `model` without these branches, or any parameter that only they used."""
    model = copied(model)
    merged = [branch for branch in branches if branch.site.merge is not None]
    with measuring(model):
        blocks = Blocks(model, {branch.owner.path for branch in merged}, example)
        forwards = {path: _forward_without(blocks, path, merged) for path in blocks.paths}
    for path, forward in forwards.items():
        model.get_submodule(path).forward = forward
    for op, channels in channels_by_op([reader for branch in branches for reader in branch.readers]).items():
        slice_inputs(model.get_submodule(op.module), op.inputs[0].shape[1], channels)
    for branch in branches:
        if branch.site.merge is None:
            replace_module(model, branch.site.module, NoChannels())
    drop_leftovers(model, structure.graph, example, structure.drops_jointly_dead)
    survivors = [branch for branch in structure.branches.values() if branch not in branches]
    if branches:
        mark_as_cut(model, survivors)
    return model


def mark_as_cut(
    model: nn.Module, survivors: Iterable[Branch], renamed: Mapping[str, set[str]] | None = None
) -> None:
    """Keep the units' names, and keep the model's library from saving it as if it were whole."""
    remember(model, survivors, renamed or {})
    for module in model.modules():
        if hasattr(module, "save_pretrained"):
            vars(module)["save_pretrained"] = refuse_to_save


def refuse_to_save(*_args: Any, **_options: Any) -> NoReturn:
    raise InputError(
        "A pruned model's config still describes every layer, so from_pretrained would fill the removed ones "
        "with random weights. Keep the run folder for infoprune.load, or use `infoprune export`."
    )


def _forward_without(blocks: Blocks, path: str, branches: list[Branch]) -> PrunedForward:
    block = blocks.model.get_submodule(path)
    start = len(path) + 1 if path else 0
    # A block may hand the addition to a child; that child's steps then become the block's.
    inline = {
        call.path
        for branch in branches
        if branch.owner.path == path
        for call in branch.merge.stack[branch.merge.stack.index(branch.owner) :]
    }
    cuts = [branch for branch in branches if branch.owner.path in inline]
    programs = [blocks.record(path, inline, training=False)]
    try:
        programs.append(blocks.record(path, inline, training=True, known=programs[0]))
        at_random = None
    except RandomPathError as error:
        at_random = error
    dead = {name[start:] for branch in cuts for name in branch.parameters}
    for training, program in enumerate(programs):
        for branch in cuts:
            _bypass(block, program, branch, branch.site.module[start:], bool(training))
        programs[training] = _without_parameters(block, program, dead)
    if at_random:
        # Stochastic depth by a coin flip: with the only branch gone, no choice is left.
        if any(_parameters_of(block, step) for step in programs[0].steps):
            raise at_random
        programs.append(programs[0])
    return PrunedForward(block, programs)


def _bypass(block: nn.Module, program: Program, branch: Branch, site: str, training: bool) -> None:
    step = next((step for step in program.steps if step.merge == (site, branch.site.merge)), None)
    if step is None:
        raise UnrecordableError("its skip connection is not the same in training and eval mode")
    operands = step.args[0] if branch.is_dense else step.args[:2]
    features = operands[branch.site.operand]
    if branch.is_dense and (len(operands) > 2 or len(branch.features.consumers) > 1):
        _make_empty(program, features, min(set(operands) - {features}, key=lambda ref: ref.slot))
        return
    shortcut, last = operands[1 - branch.site.operand], branch.merge
    if not branch.is_dense and branch.features.shape == branch.merge.shape:
        for reader in program.steps:  # The shortcut has the same sizes, and costs nothing.
            if reader.args[:1] == (features,) and (
                reader.function == Method("size") or reader.args[1:] == ("shape",)
            ):
                reader.args = (shortcut, *reader.args[1:])
    for spill in branch.spills:
        joining = next(each for each in program.steps if each.merge == (site, spill.merge.merge))
        parts, slot = list(joining.args[0]), max(each.slot for each in program.steps) + 1
        parts[spill.operand] = Ref(slot)
        joining.args = (parts, *joining.args[1:])
        program.steps.insert(
            program.steps.index(joining), Step(slot, zeros_beside, (shortcut, spill.part.shape[1]))
        )
    readers = [other for other in program.steps if step.slot in other.needs]
    if _repeats_relu(branch) and len(readers) == 1 and _is_relu(block, readers[0]):
        step, last, training = readers[0], last.consumers[0], False
    # The sum was a tensor of its own, so later in-place steps must not reach the shortcut.
    # Those that run only in training, such as dropout, were not seen.
    if last.overwritten or training:
        step.function, step.args, step.kwargs = Method("clone"), (shortcut,), {}
    else:
        program.substitute([step.slot], shortcut)


def _make_empty(program: Program, features: Ref, stream: Ref) -> None:
    """An empty slice of the stream keeps the other operands in their places in each concatenation."""
    maker = next(step for step in program.steps if step.slot == features.slot)
    maker.function, maker.args, maker.kwargs = Method("narrow"), (stream, 1, 0, 0), {}


def _repeats_relu(branch: Branch) -> bool:
    """Whether the sum goes only into a ReLU, and the shortcut comes out of one."""

    def is_relu(op: Op) -> bool:
        return op.name in ("relu", "relu_")

    consumers = branch.merge.consumers
    return is_relu(branch.shortcut) and len(consumers) == 1 and is_relu(consumers[0])


def _is_relu(block: nn.Module, step: Step) -> bool:
    if isinstance(step.function, Child):
        return type(block.get_submodule(step.function.path)) is nn.ReLU
    return getattr(step.function, "name", function_name(step.function)) in ("relu", "relu_")


def _parameters_of(block: nn.Module, step: Step) -> set[str]:
    if not isinstance(step.function, Child):
        return set()
    path = step.function.path
    return {name for name, _ in block.get_submodule(path).named_parameters(prefix=path)}


def _without_parameters(block: nn.Module, program: Program, dead: set[str]) -> Program:
    """Drop unused steps. Side outputs of dead layers, such as attention maps, become None."""
    lost: set[int] = set()
    for step in program.steps:
        parameters = _parameters_of(block, step)
        if step.needs & lost or (parameters and parameters <= dead):
            lost.add(step.slot)
    # Those layers' sizes can no longer be read. An equality is taken for a check that they fit.
    blind = [
        each.function for each in program.steps if each.slot in lost and isinstance(each.function, Guard)
    ]
    program.steps = [
        each for each in program.steps if not (each.slot in lost and isinstance(each.function, Guard))
    ]
    if program.same_shape and any(each.compare not in (operator.eq, operator.ne) for each in blind):
        program.steps.append(program.same_shape)
    program.substitute(lost & slots_in(program.output), None)
    return program.without_unused_steps()
