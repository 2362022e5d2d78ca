"""Cutting branches out of a model."""

import copy
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from ..forward.inputs import Inputs, cloned, rows
from ..forward.modes import measuring
from ..forward.outputs import output_for
from .branches import Branch, Structure
from .channels import channels_by_op, slice_inputs
from .graph import Graph, Op, function_name, record_graph
from .naming import remember
from .placeholders import NoChannels, Removed, replace_module
from .program import Child, Method, Program, PrunedForward, Ref, Step, slots_in
from .recording import RandomPathError, UnrecordableError, record_program


def cut_out(
    model: nn.Module, structure: Structure, branches: Collection[Branch], example: Inputs
) -> nn.Module:
    """A copy of `model` without these branches, or any parameter that only they used."""
    model = copy.deepcopy(model)
    merged = [branch for branch in branches if branch.site.merge is not None]
    with measuring(model):
        inputs = _inputs_of(model, {branch.owner.path for branch in merged}, example)
        forwards = {path: _forward_without(model, path, given, merged) for path, given in inputs.items()}
    for path, forward in forwards.items():
        model.get_submodule(path).forward = forward
    for op, channels in channels_by_op([reader for branch in branches for reader in branch.readers]).items():
        slice_inputs(model.get_submodule(op.module), op.inputs[0].shape[1], channels)
    for branch in branches:
        if branch.site.merge is None:
            replace_module(model, branch.site.module, NoChannels())
    _drop_unused(model, structure.graph, record_graph(model, example))
    remember(model, (branch for branch in structure.branches.values() if branch not in branches))
    return model


def _inputs_of(model: nn.Module, paths: Collection[str], example: Inputs) -> dict[str, Any]:
    inputs: dict[str, Any] = {}

    def keep(path: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs[path] = cloned((args, kwargs))

    with ExitStack() as hooks:
        for path in paths:
            module = model.get_submodule(path)
            hooks.enter_context(module.register_forward_pre_hook(partial(keep, path), with_kwargs=True))
        output_for(model, rows(example, 0, 1))
    return inputs


def _forward_without(model: nn.Module, path: str, inputs: Any, branches: list[Branch]) -> PrunedForward:
    block = model.get_submodule(path)
    start = len(path) + 1 if path else 0
    # A block may hand the addition to a child; that child's steps then become the block's.
    inline = {
        call.path
        for branch in branches
        if branch.owner.path == path
        for call in branch.merge.stack[branch.merge.stack.index(branch.owner) :]
    }
    cuts = [branch for branch in branches if branch.owner.path in inline]
    programs: list[Program] = []
    for training in (False, True):
        for name in inline:
            model.get_submodule(name).training = training
        try:
            program = record_program(block, inputs, {name[start:] for name in inline - {path}})
        except RandomPathError:
            # Stochastic depth by a coin flip: with the only branch gone, no choice is left.
            if not programs or any(_parameters_of(block, step) for step in programs[0].steps):
                raise
            programs.append(programs[0])
            continue
        finally:
            for name in inline:
                model.get_submodule(name).training = False
        for branch in cuts:
            _bypass(block, program, branch, branch.site.module[start:], training)
        dead = {name[start:] for branch in cuts for name in branch.parameters}
        programs.append(_without_parameters(block, program, dead))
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
    program.substitute(lost & slots_in(program.output), None)
    return program.without_unused_steps()


def _drop_unused(model: nn.Module, before: Graph, after: Graph) -> None:
    dead = before.uses.keys() - after.uses.keys()

    def visit(path: str, module: nn.Module) -> None:
        parameters = {name for name, _ in module.named_parameters(prefix=path)}
        if path in before.calls and path not in after.calls and parameters and parameters <= dead:
            replace_module(model, path, Removed(module))
            return
        for name in list(module._parameters):
            if f"{path}.{name}".lstrip(".") in dead:
                module._parameters[name] = None
        for name, child in list(module.named_children()):
            visit(f"{path}.{name}".lstrip("."), child)

    visit("", model)
