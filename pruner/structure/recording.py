"""Recording one module's forward pass as a `Program`, with its children as single steps.

The module runs on real tensors, so its Python control flow just works. Sizes read from tensors are
integers that remember where they came from, which keeps the batch size and most other sizes free.
"""

import operator
import random
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import raise_if_out_of_memory
from ..forward.inputs import cloned, tensors_in
from .arguments import absent, assumed_of, optional_argument
from .graph import function_name, merge_operands
from .program import ARGS, KWARGS, MODULE, Child, Guard, Method, Program, Ref, Step, map_nested
from .sizes import Size, plain

_READS_VALUES = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "equal"}
_READS_VALUES |= {"allclose", "is_nonzero", "__array__", "__contains__"}
TELLING_BATCH = 11  # Code that calls `len` is recorded on this many samples: few other sizes equal it.
_RANDOM = {"rand", "randn", "randint", "rand_like", "bernoulli", "bernoulli_", "uniform_", "randperm"}


class UnrecordableError(Exception):
    """The steps would not hold for other inputs."""


class RandomPathError(UnrecordableError):
    """The module picks its steps at random."""


def record_program(module: nn.Module, inputs: tuple[Any, Any], inline: Collection[str] = ()) -> Program:
    """Run `module.forward(*args, **kwargs)`, stepping into the submodules whose paths are in `inline`.

    An argument that is None stays free if the module only hands it on to children, as with a mask.
    """
    first = ProgramRecorder(module)
    program = _record(first, inputs, inline, [])
    steps = repr((program.steps, program.output))

    def changes(free: list[str], disguised: Collection[int] = ()) -> bool:
        with ExitStack() as stack:
            for child in module.modules():  # Whatever the trial leaves in attributes goes again.
                stack.callback(vars(child).update, dict(vars(child)))
            try:
                trial = _record(ProgramRecorder(module, disguised), inputs, inline, free)
            except Exception as error:
                raise_if_out_of_memory(error)
                return True
        stand_ins = [step.slot for step in trial.steps if step.function is optional_argument]
        trial.substitute(stand_ins, None)
        return repr((trial.steps, trial.output)) != steps

    free: list[str] = []
    for name in absent(module, *inputs):
        free += [] if changes([*free, name]) else [name]
    is_read_unseen = first.sizes and changes([], first.sizes)
    fixed = [size for size in first.sizes if is_read_unseen and changes([], [size])]
    return _record(ProgramRecorder(module, fixed=fixed), inputs, inline, free) if free or fixed else program


def _record(
    recorder: "ProgramRecorder", inputs: tuple[Any, Any], inline: Collection[str], free: list[str]
) -> Program:
    module = recorder.module
    args, kwargs = cloned(inputs)
    args, kwargs = list(recorder.bind(args, Ref(ARGS))), recorder.bind(kwargs, Ref(KWARGS))
    for name, position in absent(module, *inputs).items():
        stand_in = recorder.stand_in(position, name)
        if name in free and position < len(args):
            args[position] = stand_in
        elif name in free:
            kwargs[name] = stand_in
    python_state = random.getstate()
    with ExitStack() as stack, torch.random.fork_rng(devices=[]):
        stack.callback(random.setstate, python_state)
        with recorder.recording(inline):
            output = module.forward(*args, **kwargs)
        if random.getstate() != python_state:
            raise RandomPathError("it picks its path at random")
    output, assumed = recorder.template(output), assumed_of(module, *inputs, free=free)
    return Program(list(recorder.steps), output, assumed, bool(recorder.lengths), recorder.same_shape())


def _has_shape(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    return tensor.shape[1:] == shape


class ProgramRecorder(TorchFunctionMode):
    def __init__(
        self, module: nn.Module, disguised: Collection[int] = (), fixed: Collection[int] = ()
    ) -> None:
        """Sizes with a value in `disguised` show another one to unseen readers. Those in `fixed` stay."""
        super().__init__()
        self.module, self.disguised, self.fixed = module, disguised, fixed
        self.sizes: set[int] = set()
        self.from_size: set[int] = set()
        self.steps: list[Step] = []
        self.refs: dict[int, tuple[Tensor, Ref]] = {}  # Holding the tensor keeps its id its own.
        self.state = {
            id(value): f"{path}.{name}".lstrip(".")
            for path, child in module.named_modules()
            for name, value in (vars(child) | child._parameters | child._buffers).items()
            if isinstance(value, Tensor)
        }
        self.from_input = {ARGS, KWARGS}
        self.from_chance: set[int] = set()
        self.stand_ins: dict[int, tuple[Tensor, Ref]] = {}
        self.lengths: dict[int, Ref] = {}
        self.merges = 0
        self.inlined = [("", 0)]  # Each with the merges counted before it began.
        self.depth = 0  # Of calls inside the child that is running as one step.
        self.child_call: tuple[Any, ...] = ()

    @contextmanager
    def recording(self, inline: Collection[str]) -> Iterator[None]:
        with ExitStack() as hooks:
            for path, child in list(self.module.named_modules())[1:]:
                enter = partial(self.enter, path, path in inline)
                hooks.enter_context(child.register_forward_pre_hook(enter, with_kwargs=True, prepend=True))
                hooks.enter_context(child.register_forward_hook(self.leave))
            with self:
                yield

    def stand_in(self, position: int, name: str) -> Tensor:
        """Takes the place of a None, which children get back. Code that looks at it takes another path."""
        tensor = torch.empty(0)
        self.stand_ins[id(tensor)] = (
            tensor,
            self.append(optional_argument, (Ref(ARGS), Ref(KWARGS), position, name)),
        )
        return tensor

    def guard(self, compare: Callable[[Any, Any], Any], left: Any, right: Any) -> bool:
        outcome = compare(plain(left), plain(right))
        self.append(Guard(type(self.module).__name__, compare, outcome), self.template((left, right)))
        return outcome

    def same_shape(self) -> Step | None:
        for tensor, ref in list(self.refs.values())[:1]:
            with torch._C.DisableTorchFunction():
                return Step(-1, Guard(type(self.module).__name__, _has_shape), (ref, tuple(tensor.shape[1:])))
        return None

    def enter(self, path: str, inline: bool, _module: nn.Module, args: Any, kwargs: Any) -> Any:
        if inline and not self.depth:
            self.inlined.append((path, self.merges))
            return None
        self.depth += 1
        if self.depth > 1:
            return None
        self.child_call = (Child(path), (Ref(MODULE), *args), kwargs)
        return map_nested(lambda leaf: None if id(leaf) in self.stand_ins else plain(leaf), (args, kwargs))

    def leave(self, _module: nn.Module, _args: Any, output: Any) -> Any:
        if not self.depth:
            self.inlined.pop()
            return None
        self.depth -= 1
        function, args, kwargs = self.child_call
        return None if self.depth else self.emit(function, args, kwargs, output)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function_name(func), kwargs or {}
        if any(id(tensor) in self.stand_ins for tensor in tensors_in((args, kwargs))):
            raise UnrecordableError("it uses an argument that the example lacks")
        merge = None
        if merge_operands(name, args):
            merge = (self.inlined[-1][0], self.merges - self.inlined[-1][1])
            self.merges += 1
        # A size that reaches a child other than as its argument is no longer followed.
        given, options = map_nested(
            lambda leaf: leaf.fixed() if self.depth and isinstance(leaf, Size) else plain(leaf),
            (args, kwargs),
        )
        result = func(*given, **options)
        if self.depth:
            return result
        if name in _READS_VALUES:
            slots = {self.refs[id(tensor)][1].slot for tensor in tensors_in(args) if id(tensor) in self.refs}
            if slots & self.from_chance:
                raise RandomPathError("it picks its path at random")
            if slots & self.from_input:
                raise UnrecordableError("it branches on the data")
            if slots & self.from_size and (step := self.same_shape()):
                self.append(step.function, step.args)
            return result
        if name == "__setitem__":
            self.emit(Method(name), args, kwargs, args[0])
            return None
        if result is None or isinstance(result, (bool, str)) or name in ("dim", "ndimension"):
            return result
        if name == "__get__":
            if func.__self__.__name__ == "ndim":
                return result
            func, args = getattr, (args[0], func.__self__.__name__)
        elif args and isinstance(args[0], Tensor) and getattr(Tensor, name, None) is func:
            func = Method(name)
        bound = self.emit(func, args, kwargs, result, merge)
        if name == "__len__":  # `len` hands on a plain integer, which is then known by its value alone.
            self.lengths[result] = bound.ref
            return result if result == TELLING_BATCH else bound.fixed()
        return bound

    def emit(self, function: Any, args: Any, kwargs: Any, result: Any, merge: Any = None) -> Any:
        """Add a step, and return its result with each part tied to the step."""
        ref = self.append(function, self.template(args), self.template(kwargs), merge)
        if getattr(function, "name", function_name(function)) in _RANDOM:
            self.from_chance.add(ref.slot)
        if next(tensors_in(result), None) is None:
            self.from_input.discard(ref.slot)  # A size tells nothing of the values.
        return self.bind(result, ref)

    def append(self, function: Any, args: Any, kwargs: Any = None, merge: Any = None) -> Ref:
        step = Step(KWARGS + 1 + len(self.steps), function, args, kwargs or {}, merge)
        self.steps.append(step)
        for origin in (self.from_input, self.from_chance, self.from_size):
            if step.needs & origin:
                origin.add(step.slot)
        return Ref(step.slot)

    def bind(self, value: Any, ref: Ref) -> Any:
        if isinstance(value, Tensor):
            self.refs[id(value)] = (value, ref)
        elif isinstance(value, int) and not isinstance(value, bool):
            true = plain(value)
            value = Size(2 * true + 1 if true in self.disguised else true)
            value.recorder, value.ref, value.value = self, ref, true
            self.from_input.discard(ref.slot)
            self.from_size.add(ref.slot)
            self.sizes.add(true)
            if true in self.fixed:
                value.fixed()
        elif isinstance(value, (tuple, list, Mapping)):
            keys = list(value) if isinstance(value, Mapping) else range(len(value))
            parts = [self.bind(value[key], self.append(operator.getitem, (ref, key))) for key in keys]
            if type(value) in (tuple, list, torch.Size):
                return type(value)(parts)  # type: ignore[call-arg]
            if type(value) is dict:
                return dict(zip(keys, parts, strict=True))
        return value

    def template(self, value: Any) -> Any:
        return map_nested(self._reference, value)

    def _reference(self, leaf: Any) -> Any:
        if isinstance(leaf, Size):
            return leaf.ref if leaf.recorder is self else leaf.value
        if type(leaf) is int and leaf == TELLING_BATCH and leaf in self.lengths:
            return self.lengths[leaf]
        if isinstance(leaf, torch.Size):
            return self.template(tuple(leaf))
        if isinstance(leaf, (torch.dtype, torch.device)):
            return self._like_input(leaf)
        if id(leaf) in self.stand_ins:
            return self.stand_ins[id(leaf)][1]
        if isinstance(leaf, Tensor) and id(leaf) in self.refs:
            return self.refs[id(leaf)][1]
        if isinstance(leaf, Tensor) and id(leaf) in self.state:
            return self.append(operator.attrgetter(self.state[id(leaf)]), (Ref(MODULE),))
        return leaf

    def _like_input(self, kind: torch.dtype | torch.device) -> Any:
        """Read a device or type off the input, so that the steps follow the model when it moves."""
        attribute = "dtype" if isinstance(kind, torch.dtype) else "device"
        for tensor, ref in list(self.refs.values())[:1]:
            with torch._C.DisableTorchFunction():
                same = getattr(tensor, attribute) == kind
            if same:
                reference = self.append(getattr, (ref, attribute))
                self.from_input.discard(reference.slot)
                return reference
        return kind
