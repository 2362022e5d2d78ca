"""Weights that are zero or a signed power of two, so that a product is a shift of bits."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..forward.copying import has_plain_weight
from ..structure.graph import Graph
from ..structure.layers import Weighted

BITS = 5  # A sign, and one of 15 exponents or zero.
_EXPONENTS = 2 ** (BITS - 1) - 1


def shift_layers(model: nn.Module, graph: Graph) -> list[str]:
    """The paths of the convolutions and linear layers, in forward order."""
    paths = (
        name.removesuffix(".weight")
        for op in graph.ops
        if op.macs
        for name in op.parameters
        if name.endswith(".weight")
    )
    layers = {path: model.get_submodule(path) for path in paths}
    return [path for path, layer in layers.items() if isinstance(layer, Weighted) and has_plain_weight(layer)]


def rounded(weight: Tensor) -> Tensor:
    """Each value's nearest power of two. The exponents count down from the layer's largest."""
    fraction, exponent = torch.frexp(weight)
    exponent = exponent - (fraction.abs() < 0.75).int()
    lowest = exponent.flatten()[weight.abs().argmax()] - _EXPONENTS + 1
    powers = torch.ldexp(weight.sign(), exponent.clamp(min=lowest))
    return torch.where(weight.abs() < powers.abs() / 2, 0, powers)


@contextmanager
def trained_as_shifts(model: nn.Module, paths: Sequence[str]) -> Iterator[None]:
    """Passes use the rounded weights, while gradients go straight through to the exact ones.

    The weights are rounded for good on a normal exit.
    """
    layers = [model.get_submodule(path) for path in paths]
    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(partial(_show_rounded, paths)))
        hooks.enter_context(model.register_forward_hook(partial(_show_exact, paths), always_call=True))
        yield
    for layer in layers:
        weight = layer.get_parameter("weight").detach()
        weight.copy_(rounded(weight))


def _show_rounded(paths: Sequence[str], model: nn.Module, _args: Any) -> None:
    # An attribute hides the parameter of the same name, which keeps its place in the state and the optimizer.
    for layer in map(model.get_submodule, paths):
        if (weight := layer._parameters.get("weight")) is not None:
            vars(layer)["weight"] = rounded(weight.detach()) + (weight - weight.detach())


def _show_exact(paths: Sequence[str], model: nn.Module, _args: Any, _output: Any) -> None:
    for layer in map(model.get_submodule, paths):
        vars(layer).pop("weight", None)
