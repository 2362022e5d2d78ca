"""Watching or replacing what some of a model's modules do, for a while."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn


@contextmanager
def standing_in(model: nn.Module, forwards: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """The modules at these paths call other functions."""
    with ExitStack() as stack:
        for path, forward in forwards.items():
            own = vars(model.get_submodule(path))
            if "forward" in own:
                stack.callback(own.update, forward=own["forward"])
            else:
                stack.callback(own.pop, "forward")
            own["forward"] = forward
        yield


@contextmanager
def watching(
    model: nn.Module,
    paths: Iterable[str],
    kept: Callable[[Any, Any], Any] = lambda args, output: (args[0], output),
) -> Iterator[dict[str, Any]]:
    """Gives what is `kept` of each of these modules' latest call: by default, its input and its output."""
    seen: dict[str, Any] = {}

    def keep(path: str, _module: nn.Module, args: Any, output: Any) -> None:
        seen[path] = kept(args, output)

    with ExitStack() as stack:
        for path in paths:
            stack.enter_context(model.get_submodule(path).register_forward_hook(partial(keep, path)))
        yield seen
