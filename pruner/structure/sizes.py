"""A size that a recorded module has read, and what its code does with it."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from .program import Ref


class Size(int):
    """Whole-number arithmetic becomes steps, and a comparison a guard. Any other use fixes the size.

    Python can also read an integer unseen, as in `range(n)` or `1.0 / n`. It then gets the integer's own
    value, which a trial makes differ from `value` so that the steps show it.
    """

    recorder: Any
    ref: Ref
    value: int

    def fixed(self) -> int:
        self.recorder.guard(operator.eq, self, self.value)
        return self.value

    def __truediv__(self, other: Any) -> Any:
        return NotImplemented if isinstance(other, torch.Tensor) else self.fixed() / other

    def __pow__(self, other: Any, _modulus: Any = None) -> Any:
        return self.fixed() ** other

    def __neg__(self) -> int:
        return 0 - self

    def __bool__(self) -> bool:
        return self != 0


def plain(leaf: Any) -> Any:
    if isinstance(leaf, torch.Size):
        return torch.Size([plain(size) for size in leaf])
    return leaf.value if isinstance(leaf, Size) else leaf


def _fixing(name: str) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        return getattr(int, name)(*(each.fixed() if isinstance(each, Size) else each for each in operands))

    return method


def _arithmetic(operation: Callable[[Any, Any], Any], reflected: bool) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return NotImplemented
        own = self if isinstance(other, int) else self.fixed()
        operands = (other, own) if reflected else (own, other)
        result = operation(*map(plain, operands))
        return self.recorder.emit(operation, operands, {}, result) if own is self else result

    return method


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        return (
            self.recorder.guard(compare, self, other) if isinstance(other, (int, float)) else NotImplemented
        )

    return method


for _name in ("add", "sub", "mul", "floordiv", "mod"):
    setattr(Size, f"__{_name}__", _arithmetic(getattr(operator, _name), reflected=False))
    setattr(Size, f"__r{_name}__", _arithmetic(getattr(operator, _name), reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Size, f"__{_name}__", _comparison(getattr(operator, _name)))
for _name in ("int", "float", "rtruediv", "hash", "abs", "round", "divmod", "and", "rshift"):
    setattr(Size, f"__{_name}__", _fixing(f"__{_name}__"))
