"""The dataflow graph of one real forward pass."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import InputError, first_line, raise_if_out_of_memory
from ..forward.inputs import Inputs, call, map_tensors, tensors_in
from ..forward.logits import SQUASHES
from ..forward.modes import measuring
from ..forward.outputs import Outputs, is_by_position, joined, selected_output, selected_part
from .macs import MacCounter

_ADDITIONS = {"add", "add_", "__add__", "__radd__", "__iadd__"}
_CONCATENATIONS = {"cat", "concat", "concatenate"}
# These take only a shape or type from a tensor: how many leading tensors they take values from.
_VALUE_INPUTS = {"to": 1, "type_as": 1, "expand_as": 1, "view_as": 1, "reshape_as": 1}
_VALUE_INPUTS |= dict.fromkeys(["new_zeros", "new_ones", "new_empty", "new_full", "new_tensor"], 0)
_VALUE_INPUTS |= dict.fromkeys(["zeros_like", "ones_like", "empty_like", "full_like"], 0)


def function_name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", "")


def merge_operands(name: str, args: tuple[Any, ...]) -> list[Tensor] | None:
    """The tensors that an operation adds or concatenates, if it is such a merge."""
    if name in _ADDITIONS:
        operands = args[:2]
    elif name in _CONCATENATIONS and args:
        operands = args[0]
    else:
        return None
    floating = all(isinstance(operand, Tensor) and operand.is_floating_point() for operand in operands)
    return list(operands) if floating and len(operands) >= 2 else None


@dataclass(eq=False)
class Call:
    """One call of a module."""

    path: str
    output: "Op | None" = None
    returns_tensor: bool = False
    merges: int = 0  # Merges so far in this call, its children's included.


@dataclass(eq=False)
class Op:
    """One tensor operation."""

    index: int
    name: str
    inputs: list["Op"]
    shape: tuple[int, ...]
    stack: tuple[Call, ...]
    parameters: list[str] = field(default_factory=list)
    macs: int = 0
    merge: int | None = None  # For a merge of computed tensors: its number within `stack[-1]`.
    from_input: bool = False
    splits: bool = False  # It has several results, which the graph does not tell apart.
    overwritten: bool = False  # A later operation changes the result in place.
    consumers: list["Op"] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"Op({self.index}, {self.name}, in {self.module!r})"

    @property
    def module(self) -> str:
        return self.stack[-1].path if self.stack else ""

    @property
    def is_addition(self) -> bool:
        return self.merge is not None and self.name in _ADDITIONS

    @property
    def is_concatenation(self) -> bool:
        return self.merge is not None and self.name in _CONCATENATIONS


@dataclass
class Graph:
    """The operations of a forward pass over one sample, in order."""

    ops: list[Op]
    output: Op
    calls: Counter[str]  # How often each module ran.
    sizes: dict[str, int]  # The number of values in each parameter.
    later_outputs: list[Op] = field(default_factory=list)  # If `output` counts only for coming first.

    @property
    def macs(self) -> int:
        return sum(op.macs for op in self.ops)

    @property
    def macs_by_module(self) -> dict[str, int]:
        counts = Counter[str]()
        for op in self.ops:
            counts.update({op.module: op.macs} if op.macs else {})
        return dict(counts)

    @property
    def params(self) -> int:
        return sum(self.sizes.values())

    @property
    def logits_shape(self) -> tuple[int, ...]:
        return (1, 2) if math.prod(self.output.shape) == 1 else self.output.shape

    @cached_property
    def ending(self) -> set[str]:
        """The names of the operations that follow the last layer."""
        return {op.name for op in ancestors(self.output, lambda op, _: op.macs > 0)}

    @property
    def squashed(self) -> bool:
        """Whether a softmax or the like follows the last layer."""
        return bool(self.ending & {*SQUASHES, "exp"})

    @cached_property
    def uses(self) -> Counter[str]:
        return Counter(name for op in self.ops for name in op.parameters)

    @cached_property
    def head(self) -> str | None:
        """The path of the last linear layer, if the logits come straight from it."""
        live = ancestors(self.output)
        weighted = [op for op in self.ops if op.macs and op.from_input and op in live]
        if not weighted or weighted[-1].name != "linear":
            return None
        if weighted[-1].shape != (self.output.shape if len(self.output.shape) > 1 else (1, 1)):
            return None
        last = weighted[-1]
        return last.module if f"{last.module}.weight" in last.parameters else None


def ancestors(op: Op, skip: Callable[[Op, Op], bool] | None = None) -> set[Op]:
    """`op` and all it is computed from, not following the (consumer, input) edges that `skip` picks."""
    found, pending = {op}, [op]
    while pending:
        consumer = pending.pop()
        for source in consumer.inputs:
            if source not in found and not (skip and skip(consumer, source)):
                found.add(source)
                pending.append(source)
    return found


def record_graph(model: nn.Module, example: Inputs) -> Graph:
    given = list(tensors_in(example))
    if (
        not given
        or max(tensor.ndim for tensor in given) < 2
        or not all(tensor.ndim and len(tensor) for tensor in given)
    ):
        raise InputError("The example must be a batch of inputs, such as torch.randn(1, 3, 224, 224).")
    with measuring(model):
        sample = map_tensors(lambda tensor: tensor[:1].detach().clone(), example)
        recorder = GraphRecorder(model, list(tensors_in(sample)))
        with recorder.recording(model):
            try:
                output = call(model, sample)
            except Exception as error:
                raise_if_out_of_memory(error)
                shape = "×".join(map(str, given[0].shape[1:]))
                raise InputError(f"The model fails on an input of {shape} ({first_line(error)}).") from error
    graph = recorder.graph(selected_output(model, output))
    if is_by_position(output) and selected_part(model) is None:
        floats = (each for each in tensors_in(output) if each.is_floating_point() and each.ndim)
        graph.later_outputs = [
            recorder.producers[id(each)] for each in floats if id(each) in recorder.producers
        ][1:]
    return graph


def check_main_output(graph: Graph) -> None:
    """Refuse a tuple whose first tensor may be features, or a side head.

    It is the main one if each other is made by its layers, or is a map, or a head on less of the model.
    """

    def layers(output: Op) -> set[Op]:
        return {op for op in ancestors(output) if op.macs}

    own, shape = layers(graph.output), graph.output.shape
    for other in graph.later_outputs:
        is_shallow = other.shape == shape and len(own - layers(other)) > len(layers(other) - own)
        if not (layers(other) <= own or is_shallow or len(other.shape) > max(2, len(shape))):
            shapes = ", ".join(str(list(each.shape[1:])) for each in (graph.output, *graph.later_outputs))
            raise InputError(
                f"The model returns several tensors ({shapes} for a sample), and the first may not be its "
                "main output. Give that one's number with --main-output, or return it alone or named logits."
            )


class GraphRecorder(TorchFunctionMode):
    def __init__(self, model: nn.Module, inputs: list[Tensor]) -> None:
        super().__init__()
        self.counter = MacCounter()
        self.names = {id(parameter): name for name, parameter in model.named_parameters()}
        self.sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
        self.ops = [
            Op(n, "input", [], tuple(each.shape), (), from_input=True) for n, each in enumerate(inputs)
        ]
        self.producers = {id(each): op for op, each in zip(self.ops, inputs, strict=True)}
        # Holding the results also keeps their ids from being reused.
        self.results = [(self.producers[id(each)], each, each._version) for each in inputs]
        self.stack: list[Call] = []
        self.calls: Counter[str] = Counter()

    @contextmanager
    def recording(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for path, module in model.named_modules():
                if isinstance(module, torch.jit.ScriptModule):
                    raise InputError(
                        "TorchScript modules hide their structure. Pass the Python module instead."
                    )
                hooks.enter_context(module.register_forward_pre_hook(partial(self.enter, path), prepend=True))
                hooks.enter_context(module.register_forward_hook(self.leave))
            with self.counter, self:
                yield

    def enter(self, path: str, _module: nn.Module, _args: Any) -> None:
        self.stack.append(Call(path))
        self.calls[path] += 1

    def leave(self, _module: nn.Module, _args: Any, output: Any) -> None:
        ended = self.stack.pop()
        ended.output = self.producers.get(id(next(tensors_in(output), None)))
        ended.returns_tensor = isinstance(output, Tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, macs = function_name(func), self.counter.macs
        given = list(tensors_in((args, kwargs)))
        versions = [_version(tensor) for tensor in given]
        result = func(*args, **(kwargs or {}))
        changed = [tensor for tensor, old in zip(given, versions, strict=True) if _version(tensor) != old]
        results = [args[0]] if name == "__setitem__" else list(tensors_in(result))
        if not results or (not changed and len(given) == 1 and results[0] is given[0]):
            return result

        given = given[: _VALUE_INPUTS.get(name)]
        inputs = [self.producers[id(tensor)] for tensor in given if id(tensor) in self.producers]
        op = Op(len(self.ops), name, inputs, tuple(results[0].shape), tuple(self.stack))
        op.parameters = [self.names[id(tensor)] for tensor in given if id(tensor) in self.names]
        op.macs = self.counter.macs - macs
        op.splits = len(results) > 1
        op.from_input = any(source.from_input for source in inputs)
        if operands := merge_operands(name, args):
            op.merge = self.stack[-1].merges if len(operands) == len(inputs) else None
            for each in self.stack:
                each.merges += 1
        for source in inputs:
            source.consumers.append(op)
        self.ops.append(op)
        for tensor in self._written(results, changed):
            self.producers[id(tensor)] = op
            self.results.append((op, tensor, _version(tensor)))
        return result

    def _written(self, results: list[Tensor], changed: list[Tensor]) -> Iterator[Tensor]:
        yield from (tensor for tensor in results if id(tensor) not in self.names)
        # Writing into a view also writes into the tensor that it is a view of.
        yield from (tensor._base for tensor in changed if tensor._base is not None)

    def graph(self, output: Tensor | Outputs) -> Graph:
        for op, tensor, version in self.results:
            op.overwritten |= _version(tensor) != version
        if any(id(each) not in self.producers for each in tensors_in(output)):
            raise InputError("The model's output is not computed from its input by torch operations.")
        ends = [self.producers[id(each)] for each in tensors_in(output)]
        if len(ends) > 1:  # One last operation reads them all, and so keeps every head alive.
            self.ops.append(
                Op(len(self.ops), "outputs", ends, tuple(joined(output).shape), (), from_input=True)
            )
            for each in ends:
                each.consumers.append(self.ops[-1])
        return Graph(self.ops, self.ops[-1] if len(ends) > 1 else ends[0], self.calls, self.sizes)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def common_call(ops: list[Op]) -> Call:
    """The innermost call that holds them all."""
    levels = zip(*(op.stack for op in ops), strict=False)
    return [calls[0] for calls in levels if all(call is calls[0] for call in calls)][-1]
