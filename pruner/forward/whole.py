"""A model as its user calls it, beside the tensors in and out that are pruned, timed and exported.

For most models the two are the same. A detector takes a list of images and ends in steps that depend on the
data, so its `forward` is replaced by its dense part, and `whole` gives the model around that.
"""

import copy
import dataclasses
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from .copying import copied
from .inputs import Inputs, call, cloned, tensors_in
from .modes import measuring
from .outputs import Outputs, selected_output

_DENSE = "_infoprune_dense"


class Port(NamedTuple):
    """The n-th tensor that a module takes or returns, in one of its calls."""

    path: str
    call: int
    position: int


class DensePart(NamedTuple):
    entries: list[Port]
    exits: dict[str, Port]
    calls: Counter[str]  # The modules that it consists of, with how often one pass calls each.


def set_dense_part(model: nn.Module, part: DensePart, forward: Callable[..., Any]) -> None:
    vars(model).update({_DENSE: part, "forward": forward})


def dense_part(model: nn.Module) -> DensePart | None:
    """None for a model that is dense from end to end."""
    return vars(model).get(_DENSE)


def whole(model: nn.Module) -> nn.Module:
    """The model with its own `forward`. It shares the layers of the one given."""
    if not dense_part(model):
        return model
    view = copy.copy(model)
    del vars(view)["forward"], vars(view)[_DENSE]
    return view


@contextmanager
def receiving(model: nn.Module, example: Inputs, receive: Callable[[Inputs], object]) -> Iterator[None]:
    """In each pass of `whole(model)`, hand on what the dense part gets, in the form of the example."""
    if not (part := dense_part(model)):

        def at_root(_model: nn.Module, args: Any, kwargs: Any) -> None:
            receive(cloned(_like(example, model, args, kwargs)))

        with model.register_forward_pre_hook(at_root, with_kwargs=True, prepend=True):
            yield
        return
    calls, found = Counter[str](), list[Tensor]()

    def enter(path: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
        turn, given = (path, calls[path] % part.calls[path]), list(tensors_in((args, kwargs)))
        calls[path] += 1
        found.extend(given[port.position].clone() for port in part.entries if port[:2] == turn)
        if len(found) == len(part.entries):
            inputs = tuple(found) if len(found) > 1 else found[0]
            found.clear()
            receive(inputs)

    with ExitStack() as hooks:
        for path in {port.path for port in part.entries}:
            module = model.get_submodule(path)
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, path), with_kwargs=True))
        yield


class _ReceivedError(Exception):
    """Ends a forward pass early."""


def dense_inputs(model: nn.Module, inputs: Any) -> Inputs:
    """What the dense part gets when the whole model is called with `inputs`."""
    if not dense_part(model):
        return inputs

    def stop(given: Inputs) -> None:
        found.append(given)
        raise _ReceivedError

    found: list[Inputs] = []
    view = whole(model)
    with suppress(_ReceivedError), measuring(view), receiving(model, None, stop):
        call(view, cloned(inputs))
    return found[0]


@contextmanager
def answered_by(
    model: nn.Module, example: Inputs, run: Callable[[Inputs], Tensor | Outputs]
) -> Iterator[nn.Module]:
    """A copy of the whole model whose dense part gives what `run` does, such as an exported file."""
    model, pending = copied(model).eval(), list[Inputs]()
    if not (part := dense_part(model)):
        with measuring(model):
            template = call(model, cloned(example))
        own = [id(each) for each in tensors_in(selected_output(model, template))]

        def forward(*_args: Any, **_kwargs: Any) -> Any:
            # What the file does not give, such as a loss, must not come from the float model.
            served = dict(zip(own, tensors_in(run(pending.pop())), strict=True))
            return swapped(template, lambda tensor: served.get(id(tensor)))

        model.forward = forward
        with receiving(model, example, pending.append):
            yield model
        return
    calls, served = Counter[str](), dict[Port, Tensor]()

    def leave(path: str, _module: nn.Module, _args: Any, output: Any) -> Any:
        turn, made = (path, calls[path] % part.calls[path]), list(tensors_in(output))
        calls[path] += 1
        if pending:
            served.update(zip(part.exits.values(), tensors_in(run(pending.pop())), strict=True))
        swaps = {id(made[port.position]): each for port, each in served.items() if port[:2] == turn}
        return swapped(output, lambda tensor: swaps.get(id(tensor), tensor))

    # The float layers still run, since the code around them may read the shapes of their maps.
    for path in {port.path for port in part.exits.values()}:
        model.get_submodule(path).register_forward_hook(partial(leave, path))
    with receiving(model, example, pending.append):
        yield whole(model)


def _like(example: Inputs, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    """The arguments that the example has too, whether they came by position or by keyword."""
    names = list(inspect.signature(type(model).forward).parameters)[1:]
    if isinstance(example, Mapping):
        given = dict(zip(names, args, strict=False)) | kwargs
        return {name: given[name] for name in example if given.get(name) is not None}
    listed = (*args, *(kwargs[name] for name in names if name in kwargs))
    return listed[: len(example)] if isinstance(example, tuple) else listed[0]


def swapped(output: Any, swap: Callable[[Tensor], Any]) -> Any:
    """A copy with other tensors. pytree does not look into a user's own dicts and dataclasses."""
    if isinstance(output, Tensor):
        return swap(output)
    if isinstance(output, (tuple, list)):
        parts = [swapped(each, swap) for each in output]
        return type(output)(*parts) if hasattr(output, "_fields") else type(output)(parts)
    if isinstance(output, MutableMapping):
        output = copy.copy(output)
        for key in list(output):
            output[key] = swapped(output[key], swap)
    elif dataclasses.is_dataclass(output):
        output = copy.copy(output)
        vars(output).update(swapped(vars(output), swap))
    return output
