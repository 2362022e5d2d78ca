"""Passing batches through a causal model one layer at a time, so that only the stream is ever held."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..forward.inputs import Inputs, first_tensor
from ..forward.intercepting import standing_in
from ..forward.kernels import FastLinear
from ..forward.padding import MASK
from .head import States
from .layout import Layout

Stream = list[Tensor]  # For each batch, `[samples, length, channels]`.
_RIDGE = 4.0  # Most of what a removed layer added cannot be predicted.


class Layerwise:
    """The model's own code prepares each layer's masks and positions, and finishes the stream."""

    def __init__(self, model: nn.Module, layout: Layout, batches: Sequence[Inputs]) -> None:
        self.model, self.layout, self.batches = model, layout, batches
        self.masks = [each[MASK] != 0 for each in batches]
        self.arguments: list[dict[str, Any]] = [{} for _ in batches]

    def start(self) -> Stream:
        """The stream before the first layer. This comes before any other call."""
        return [self._around_the_layers(number, None)[0] for number in range(len(self.batches))]

    @torch.no_grad()
    def step(self, layer: str, number: int, states: Tensor) -> Tensor:
        args, kwargs = self.arguments[number][layer]
        with FastLinear():
            return first_tensor(self.model.get_submodule(layer)(states, *args, **kwargs))

    def through(self, layers: Sequence[str], stream: Stream) -> Stream:
        for layer in layers:
            stream = [self.step(layer, *each) for each in enumerate(stream)]
        return stream

    def finish(self, stream: Stream) -> Stream:
        """From the last layer's output to what the head reads."""
        return [self._around_the_layers(*each)[1] for each in enumerate(stream)]

    @torch.no_grad()
    def _around_the_layers(self, number: int, last: Tensor | None) -> tuple[Tensor, Tensor]:
        given = []

        def layer(path: str, states: Tensor, *args: Any, **kwargs: Any) -> Any:
            given.append(states)
            self.arguments[number][path] = args, kwargs
            states = states if last is None else last
            return (states, None) if self.layout.gives_tuples else states

        with standing_in(self.model, {path: partial(layer, path) for path in self.layout.layers}):
            output = States(self.model, False)(self.batches[number])
        return given[0], output


def token_weights(before: Tensor, after: Tensor) -> Tensor:
    """Each token counts relative to its own size. The first of a text is huge, and would swamp the rest."""
    return 1 / before.norm(dim=-1, keepdim=True).maximum(after.norm(dim=-1, keepdim=True)).clamp(min=1e-12)


def channel_weights(squares: Tensor) -> Tensor:
    """From their sums of squares. A few channels are always large, and matter no more for that."""
    return (squares + squares.median()).rsqrt()


def ridge_factor(gram: Tensor, rows: float) -> Tensor:
    """The Cholesky factor of a ridge regression with so many rows for each unknown. `gram` is changed."""
    gram.diagonal().add_(_RIDGE / rows * gram.diagonal().mean() + 1e-30)
    return torch.linalg.cholesky(gram)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`, summed over rows."""
    with torch.no_grad(), FastLinear():
        return nn.functional.linear(left.T, right.T)
