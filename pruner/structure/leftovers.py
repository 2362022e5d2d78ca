"""Dropping the layers that a cut has left without a use."""

from torch import nn

from ..errors import InputError
from ..forward.inputs import Inputs
from .graph import Graph, ancestors, record_graph
from .placeholders import Removed, Unread, replace_module


def drop_leftovers(model: nn.Module, before: Graph, example: Inputs, jointly_dead: bool) -> None:
    after = record_graph(model, example)
    if jointly_dead and (
        unread := {path: model.get_submodule(path) for path in _unread_modules(before, after)}
    ):
        for path in unread:
            replace_module(model, path, Unread())
        try:
            after = record_graph(model, example)
        except InputError:  # The code around them needs their true shapes, so they stay.
            for path, module in unread.items():
                replace_module(model, path, module)
    _drop_unused(model, before, after)


def _unread_modules(before: Graph, after: Graph) -> set[str]:
    """The outermost modules that still run, but whose weights no longer reach the output."""
    live = ancestors(after.output)
    lost = {name for op in ancestors(before.output) for name in op.parameters}
    lost -= {name for op in live for name in op.parameters}
    needed = {
        call.path for op in after.ops if op in live or not lost >= {*op.parameters} for call in op.stack
    }
    outermost = (
        next((call.path for call in op.stack if call.path not in needed and call.returns_tensor), None)
        for op in after.ops
        if lost & {*op.parameters}
    )
    return {path for path in outermost if path}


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
