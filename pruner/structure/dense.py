"""Finding a model's dense part: its layers up to the first step whose shapes depend on the data."""

import operator
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..forward.inputs import arguments, call, cloned, tensors_in
from ..forward.modes import measuring
from ..forward.outputs import flat_outputs
from ..forward.whole import DensePart, Port, set_dense_part
from .graph import Call, GraphRecorder, Op, ancestors
from .program import ARGS, Guard, Program, PrunedForward, Ref
from .recording import ProgramRecorder, UnrecordableError

_PICKS_BY_VALUE = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "nms"}
_PICKS_BY_VALUE |= {"roi_align", "roi_pool"}


@dataclass
class _Visit:
    """One call of a module, with the operation that made each tensor that it took and returned."""

    call: Call
    number: int
    taken: list[Op | None]
    is_plain: bool  # It takes and returns only batches of tensors, and constants.
    returned: list[tuple[str, Op | None]] = field(default_factory=list)


class Trace(GraphRecorder):
    """The whole model's pass over one sample."""

    def __init__(self, model: nn.Module, inputs: Any) -> None:
        inputs = cloned(inputs)
        super().__init__(model, list(tensors_in(inputs)))
        self.visits: dict[Call, _Visit] = {}
        with measuring(model), ExitStack() as hooks:
            for module in model.modules():
                hooks.enter_context(module.register_forward_pre_hook(self._take, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._return))
            with self.recording(model):
                self.output = call(model, inputs)
        flags = {op for op, tensor, _ in self.results if tensor.dtype == torch.bool}
        weighted, self.late = set[Op](), set[Op]()
        for op in self.ops:
            if op.parameters or weighted.intersection(op.inputs):
                weighted.add(op)
            by_flags = (op.name, len(op.inputs)) == ("where", 1) and len(op.shape) == 1
            by_flags |= op.name == "__getitem__" and not flags.isdisjoint(op.inputs[1:])
            if self.late.intersection(op.inputs) or (
                op in weighted and (op.name in _PICKS_BY_VALUE or by_flags)
            ):
                self.late.add(op)

    @property
    def ends_by_value(self) -> bool:
        """Whether the last layer is followed by such a step as non-maximum suppression."""
        last = max((op.index for op in self.ops if op.macs and op.parameters), default=0)
        return any(op.index > last and self.late.isdisjoint(op.inputs) for op in self.late)

    def dense_visits(self) -> list[_Visit]:
        """The outermost calls that hold layers, and nothing that depends on the data."""
        spoilt = {each for op in self.late for each in op.stack}
        found = (
            next((each for each in op.stack[1:] if each not in spoilt and self.visits[each].is_plain), None)
            for op in self.ops
            if op.parameters and op.from_input
        )
        return [self.visits[each] for each in dict.fromkeys(found) if each]

    def _take(self, _module: nn.Module, args: Any, kwargs: Any) -> None:
        taken, latest = [self.producers.get(id(each)) for each in tensors_in((args, kwargs))], self.stack[-1]
        self.visits[latest] = _Visit(latest, self.calls[latest.path] - 1, taken, _is_plain((args, kwargs)))

    def _return(self, _module: nn.Module, _args: Any, output: Any) -> None:
        visit, names = self.visits[self.stack[-1]], {id(each): n for n, each in flat_outputs(output).items()}
        visit.is_plain &= _is_plain(output) and all(len(each) == 1 for each in flat_outputs(output).values())
        visit.returned = [
            (names.get(id(each), ""), self.producers.get(id(each))) for each in tensors_in(output)
        ]


def _is_plain(value: Any) -> bool:
    if isinstance(value, (tuple, list, Mapping)):
        return all(map(_is_plain, value.values() if isinstance(value, Mapping) else value))
    return value is None or isinstance(value, (Tensor, bool, int, float, str))


def keep_dense_part(model: nn.Module, form: Any) -> None:
    """Make the model's `forward` its dense part. `form` is what `form_of` gave for one sample's inputs."""
    inputs = _sample_like(form)
    trace = Trace(model, inputs)
    if not (visits := trace.dense_visits()):
        raise InputError(
            "The model has no part that takes and returns batches of tensors. Put its layers into a "
            "submodule that does, with the resizing and the decoding around it."
        )
    part = _ports(trace, visits)
    recorder = _DenseRecorder(model, part)
    inline = {path for path, _ in model.named_modules()} - part.calls.keys()
    try:
        with measuring(model), recorder.recording(inline), suppress(_DoneError):
            args, kwargs = arguments(cloned(inputs))
            model.forward(*args, **kwargs)
    except UnrecordableError as error:
        raise InputError(
            f"The model's dense part cannot be run alone: between its layers, {error}."
        ) from error
    steps = [step for step in recorder.steps if not isinstance(step.function, Guard)]
    outputs = recorder.outputs if len(recorder.outputs) > 1 else next(iter(recorder.outputs.values()))
    program = Program(steps, outputs).without_unused_steps()
    set_dense_part(model, part, PrunedForward(model, [program, program]))


def _ports(trace: Trace, visits: list[_Visit]) -> DensePart:
    calls = {visit.call for visit in visits}
    inside = {op for op in trace.ops if not calls.isdisjoint(op.stack)}
    read = {each for visit in visits for op in visit.taken if op for each in ancestors(op)}
    entries: dict[Op, Port] = {}
    exits: list[tuple[str, Port]] = []
    for visit in visits:
        port = partial(Port, visit.call.path, visit.number)
        for position, op in enumerate(visit.taken):
            if op and op.from_input and inside.isdisjoint(ancestors(op)):
                entries.setdefault(op, port(position))
        for position, (name, op) in enumerate(visit.returned):
            if name and op and not (op in read and read | inside >= {*op.consumers}):
                exits.append((name, port(position)))
    names = [name for name, _ in exits]
    if len({*names}) < len(names) or not all(map(str.isidentifier, names)):
        names = [f"output_{number}" for number in range(1, len(names) + 1)]
    named = dict(zip(names, (port for _, port in exits), strict=True))
    return DensePart(list(entries.values()), named, Counter(visit.call.path for visit in visits))


class _DoneError(Exception):
    """The last of the dense part has run."""


class _DenseRecorder(ProgramRecorder):
    """Records from the first module of the dense part to the last."""

    def __init__(self, model: nn.Module, part: DensePart) -> None:
        super().__init__(model)
        self.part, self.calls, self.path = part, Counter[str](), ""
        self.outputs: dict[str, Ref] = {}

    def enter(self, path: str, inline: bool, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not inline and not self.depth:
            self.path, given = path, list(tensors_in((args, kwargs)))
            for number, port in enumerate(self.part.entries):
                if port[:2] == (path, self.calls[path]):
                    self.bind(given[port.position], self.append(operator.getitem, (Ref(ARGS), number)))
        return super().enter(path, inline, module, args, kwargs)

    def leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        is_step, result = self.depth == 1, super().leave(module, args, output)
        if is_step:
            made, turn = list(tensors_in(output)), (self.path, self.calls[self.path])
            self.outputs |= {
                name: self.template(made[port.position])
                for name, port in self.part.exits.items()
                if port[:2] == turn
            }
            self.calls[self.path] += 1
            if self.calls == self.part.calls:
                raise _DoneError
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.path:
            return func(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)


def form_of(inputs: Any) -> Any:
    """The shapes and types of a call's arguments, as plain JSON."""
    if isinstance(inputs, Tensor):
        return {"shape": list(inputs.shape), "dtype": str(inputs.dtype).removeprefix("torch.")}
    if isinstance(inputs, Mapping):
        return {"dict": {name: form_of(each) for name, each in inputs.items()}}
    if isinstance(inputs, (tuple, list)):
        return {"tuple" if isinstance(inputs, tuple) else "list": list(map(form_of, inputs))}
    if not _is_plain(inputs):
        raise InputError(
            f"The model is called with a {type(inputs).__name__}. Its inputs must be tensors and constants, "
            "in lists, tuples or dicts. Give the Task inputs=, or convert them in the collate_fn."
        )
    return inputs


def _sample_like(form: Any) -> Any:
    if not isinstance(form, dict):
        return form
    if "shape" in form:
        dtype, noise = getattr(torch, form["dtype"]), torch.Generator().manual_seed(0)
        return (torch.rand(form["shape"], generator=noise) + (not dtype.is_floating_point)).to(dtype)
    if "dict" in form:
        return {name: _sample_like(each) for name, each in form["dict"].items()}
    return (tuple if "tuple" in form else list)(map(_sample_like, *form.values()))
