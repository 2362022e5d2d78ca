"""A module's forward pass as a list of steps that can be edited and replayed."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from ..errors import InputError
from .arguments import Assumed, check_arguments

MODULE, ARGS, KWARGS = range(3)  # The slots that are filled before the first step.
Values = dict[int, Any]


@dataclass(frozen=True)
class Ref:
    """Stands for the value in a slot."""

    slot: int


@dataclass(frozen=True)
class Method:
    """Calls a method of its first argument. Unlike many tensor methods, it can be pickled."""

    name: str

    def __call__(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(target, self.name)(*args, **kwargs)
        return target if self.name == "__setitem__" else result


@dataclass(frozen=True)
class Child:
    """Calls a submodule, looked up anew each time so that it can be swapped."""

    path: str

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        for name in self.path.split(".") if self.path else ():
            module = module._modules[name]  # type: ignore[assignment]
        return module(*args, **kwargs)


@dataclass(frozen=True)
class Guard:
    """Checks that a comparison of sizes comes out as it did when the steps were recorded."""

    block: str
    compare: Callable[[Any, Any], Any]
    outcome: bool = True

    def __call__(self, left: Any, right: Any) -> None:
        if bool(self.compare(left, right)) != self.outcome:
            raise InputError(
                f"The code of a {self.block} depends on the size of its input, and it was pruned at another "
                "size. Prune with an example of this size."
            )


@dataclass
class Step:
    slot: int
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    merge: tuple[str, int] | None = None  # For the n-th merge of a module: its path and n.

    def run(self, values: Values) -> None:
        kwargs = fill(self.kwargs, values) if self.kwargs else self.kwargs
        values[self.slot] = self.function(*fill(self.args, values), **kwargs)

    @property
    def needs(self) -> set[int]:
        return slots_in((self.args, self.kwargs))


@dataclass
class Program:
    steps: list[Step]
    output: Any
    assumed: Assumed | None = None
    reads_length: bool = False  # The code called `len` on a tensor.
    same_shape: Step | None = None  # Allows only the recorded shape of a sample, where no other guard can.

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.assumed:
            check_arguments(module, args, kwargs, self.assumed)
        values = {MODULE: module, ARGS: args, KWARGS: kwargs}
        for step in self.steps:
            step.run(values)
        return fill(self.output, values)

    def without_unused_steps(self) -> "Program":
        needed, steps = slots_in(self.output), []
        for step in reversed(self.steps):
            if step.slot in needed or isinstance(step.function, Guard):
                needed |= step.needs
                steps.append(step)
        return replace(self, steps=steps[::-1])

    def substitute(self, slots: Iterable[int], replacement: Ref | None) -> None:
        """Make everything that reads one of these slots read `replacement`."""
        old = set(slots)

        def swap(leaf: Any) -> Any:
            return replacement if type(leaf) is Ref and leaf.slot in old else leaf

        for step in self.steps:
            step.args, step.kwargs = map_nested(swap, (step.args, step.kwargs))
        self.output = map_nested(swap, self.output)


@dataclass(eq=False)
class PrunedForward:
    """Stands in for a block's `forward`, so that the block keeps its class and its attributes."""

    block: nn.Module
    programs: Sequence[Program]  # For eval mode, then for training.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.programs[int(self.block.training)](self.block, args, kwargs)


def fill(template: Any, values: Values) -> Any:
    return map_nested(lambda leaf: values[leaf.slot] if type(leaf) is Ref else leaf, template)


def slots_in(template: Any) -> set[int]:
    slots: set[int] = set()
    map_nested(lambda leaf: slots.add(leaf.slot) if type(leaf) is Ref else leaf, template)
    return slots


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to the leaves of a step's arguments.

    pytree sees into neither slices nor a user's own dicts, and would slow every pass of a pruned block.
    """
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([map_nested(function, item) for item in value])
    if isinstance(value, dict):
        items = {key: map_nested(function, item) for key, item in value.items()}
        return items if kind is dict else kind(**items)
    if kind is slice:
        return slice(*map_nested(function, (value.start, value.stop, value.step)))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return kind(*map_nested(function, tuple(value)))
    return function(value)
