"""A causal model's layers, and the attention and the MLP in each, as its forward pass shows them."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..errors import InputError
from ..structure.graph import Graph, Op, ancestors, common_call

_ATTENTION = ("scaled_dot_product_attention", "softmax")
_UNCHANGING = {"add", "add_", "view", "reshape", "dropout", "contiguous"}


@dataclass(frozen=True)
class Part:
    """Some products write its inner channels, and one reads them."""

    writers: list[Op]
    reader: Op
    module: str | None  # That holds them and nothing else with a product, if one does.
    is_direct: bool  # The reader's output is only added to the stream.


@dataclass(frozen=True)
class Layout:
    layers: dict[str, list[Op]]  # A path keeps the number that its layer has in the starting model.
    attentions: dict[str, Part]  # By layer.
    mlps: dict[str, Part]
    head: Op
    gives_tuples: bool  # Whether a layer returns more than the stream.


def container_of(model: Any) -> tuple[str, nn.ModuleList]:
    """Find the list of layers, with its path."""
    for path, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == model.config.num_hidden_layers:
            return path, module
    raise _no_list(model)


def layer_paths(model: nn.Module) -> list[str]:
    path, layers = container_of(model)
    return [f"{path}.{name}" for name in layers._modules]


def _no_list(model: nn.Module) -> InputError:
    return InputError(f"{type(model).__name__} does not run one list of layers, which is not supported.")


def layout_of(model: nn.Module, graph: Graph) -> Layout:
    layers: dict[str, list[Op]] = {path: [] for path in layer_paths(model)}
    if any(graph.calls[path] != 1 for path in layers):
        raise _no_list(model)
    attentions, mlps, gives_tuples = {}, {}, False
    for op in graph.ops:
        for call in (each for each in op.stack if each.path in layers):
            layers[call.path].append(op)
            gives_tuples = not call.returns_tensor
    for path, ops in layers.items():
        products = [op for op in ops if op.macs and op.parameters]
        mixing = next((op.index for op in ops if op.name in _ATTENTION), None)
        split = 0 if mixing is None else 1 + sum(op.index < mixing for op in products)
        if part := _part(model, path, products[:split], ops):
            attentions[path] = part
        if (part := _part(model, path, products[split:], ops)) and len(part.writers) <= 2:
            mlps[path] = part
    head = next(op for op in reversed(graph.ops) if op.macs and op.parameters)
    return Layout(layers, attentions, mlps, head, gives_tuples)


def _part(model: nn.Module, layer: str, products: list[Op], ops: list[Op]) -> Part | None:
    if len(products) < 2 or not all(_is_plain(model.get_submodule(op.module)) for op in products):
        return None
    *writers, reader = products
    sources = ancestors(reader, lambda _, source: source.index < ops[0].index)
    if not sources.issuperset(writers) or len({matrix(model, op.module).shape[1] for op in writers}) > 1:
        return None
    module, after = common_call(products).path, {reader}
    for op in ops:
        after.update([op] if after.intersection(op.inputs) else [])
    is_direct = all(op.name in _UNCHANGING for op in after - {reader})
    return Part(writers, reader, None if module == layer else module, is_direct)


def _is_plain(module: nn.Module) -> bool:
    return type(module) is nn.Linear or is_transposed(module)


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's linear layers keep their weights as `[inputs, outputs]`."""
    return type(module).__name__ == "Conv1D"


def matrix(model: nn.Module, path: str) -> Tensor:
    """A view of a linear layer's weight as `[outputs, inputs]`."""
    weight = model.get_parameter(f"{path}.weight").detach()
    return weight.T if is_transposed(model.get_submodule(path)) else weight


def as_weight(model: nn.Module, path: str, values: Tensor) -> Tensor:
    """From such a matrix back to the layer's own form."""
    return (values.T if is_transposed(model.get_submodule(path)) else values).float().contiguous()
