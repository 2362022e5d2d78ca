"""The arguments that a block was recorded with. Its Python code may have branched on them, unseen."""

import inspect
import sys
from itertools import takewhile
from typing import Any

from torch import Tensor, nn

from ..errors import InputError
from ..forward.inputs import tensors_in

# By position and by name, the constants that steps were recorded for; `...` stands for any value.
Assumed = dict[Any, Any]


def check_arguments(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], assumed: Assumed
) -> None:
    for key, value in (*enumerate(args), *kwargs.items()):
        # Options that no parameter is named for are only passed along.
        if not _fits(value, assumed[key]) if key in assumed else list(tensors_in(value)):
            raise InputError(
                f"A {type(module).__name__} was pruned without this value of its argument {key}, and would "
                "ignore it. Prune with an example that passes it: a dict or tuple of all the inputs."
            )


def optional_argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)


def _parameters(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, tuple[int, Any]]:
    """Each named parameter of `forward`, with its position and value."""
    _self, *parameters = inspect.signature(type(module).forward).parameters.values()
    named = takewhile(lambda each: each.kind is each.POSITIONAL_OR_KEYWORD, parameters)
    found = {
        each.name: (n, args[n] if n < len(args) else kwargs.get(each.name, each.default))
        for n, each in enumerate(named)
    }
    late = (each for each in parameters if each.kind is each.KEYWORD_ONLY)
    return found | {each.name: (sys.maxsize, kwargs.get(each.name, each.default)) for each in late}


def absent(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, int]:
    passed_along = {name: (sys.maxsize, value) for name, value in kwargs.items()}
    return {
        name: n
        for name, (n, value) in (passed_along | _parameters(module, args, kwargs)).items()
        if value is None
    }


def assumed_of(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], free: list[str]) -> Assumed:
    assumed: Assumed = dict(enumerate(map(_constants, args)))
    assumed |= {name: ... for name, value in kwargs.items() if name in free or list(tensors_in(value))}
    for name, (position, value) in _parameters(module, args, kwargs).items():
        # A whole number is mostly a size, which the steps follow. One with a default is an option.
        is_option = type(value) is int and type(_default(module, name)) is int
        assumed[position] = assumed[name] = ... if name in free else value if is_option else _constants(value)
    return assumed


def _default(module: nn.Module, name: str) -> Any:
    return inspect.signature(type(module).forward).parameters[name].default


def _constants(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return [_constants(item) for item in value]
    return value if value is None or isinstance(value, (bool, float, str)) else ...


def _fits(value: Any, assumed: Any) -> bool:
    if assumed is ...:
        return True
    if isinstance(assumed, list):
        return (
            isinstance(value, (tuple, list))
            and len(value) == len(assumed)
            and all(map(_fits, value, assumed))
        )
    return not isinstance(value, Tensor) and (value == assumed or not (value or assumed))
