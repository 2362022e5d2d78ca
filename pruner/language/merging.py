"""Merging the MLPs of removed layers into the one before them, which keeps the best neurons of them all."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..forward.intercepting import watching
from ..moves.elimination import Reading, elimination_errors
from .layerwise import Layerwise, Stream, channel_weights, product, ridge_factor
from .layout import Part, as_weight, matrix

# An MLP's tensors with a row for each neuron: its writers' weights, their biases, and its reader's weight.
Neurons = list[Tensor]
_BAND = 1024  # Rows of a product that exist at once.


class Donors:
    """The MLPs that go after `host`, as the uncut model uses them."""

    def __init__(self, uncut: nn.Module, host: Part | None, gone: Sequence[Part]) -> None:
        self.uncut = uncut
        self.parts = [each for each in gone if host and _are_alike(uncut, host, each)]
        self.writers = [each.writers[0].module for each in (host, *self.parts)] if host and self.parts else []
        self.readers = [each.reader.module for each in self.parts]
        self.moments: Any = 0  # Of the host's input, with itself and with each donor's.
        self.squares: Any = 0  # Of the donors' neurons.

    def observe(self, seen: Mapping[str, Any], mask: Tensor, weights: Tensor) -> None:
        """`seen` has what the `writers` and `readers` took for one batch."""
        if self.parts:
            inputs = [seen[path][0][mask] for path in self.writers]
            self.moments = self.moments + product(inputs[0], torch.cat(inputs, 1))
            reads = torch.cat([seen[path][0][mask] for path in self.readers], 1)
            self.squares = self.squares + (reads * weights[mask]).square().sum(0)

    def strongest(self, count: int) -> Neurons:
        """The neurons that add most to the stream, made to work on the host's input by regression."""
        gram, *crosses = self.moments.double().split(len(self.moments), 1)
        gram = gram + (1e-3 * gram.diagonal() + 1e-6 * gram.diagonal().mean() + 1e-30).diag()
        offered = [_neurons(self.uncut, part) for part in self.parts]
        sizes = self.squares * torch.cat([each[-1].square().sum(1) for each in offered])
        is_chosen = torch.zeros_like(sizes, dtype=torch.bool).index_fill(0, sizes.topk(count).indices, True)
        found = []
        for part, tensors, cross, chosen in zip(
            self.parts, offered, crosses, is_chosen.split([len(each[-1]) for each in offered]), strict=True
        ):
            change, writers = torch.linalg.solve(gram, cross).float().T, len(part.writers)
            found.append([t[chosen] @ change if n < writers else t[chosen] for n, t in enumerate(tensors)])
        return [torch.cat(each) for each in zip(*found, strict=True)]


def merge(walk: Layerwise, layer: str, donors: Donors, stream: Stream, goal: Stream, weights: Stream) -> None:
    """Of its own and the donors' neurons, the MLP keeps those that lead best from `stream` to `goal`."""
    model, mlp = walk.model, walk.layout.mlps[layer]
    own = _neurons(model, mlp)
    offered = donors.strongest(width := len(own[-1]))
    # Nothing else holds the regression's large matrix, so it is freed as the elimination goes on.
    errors = elimination_errors([_regression(walk, layer, offered, stream, goal, weights)], 2 * width)
    kept = sorted(np.argsort(errors, kind="stable")[width:].tolist())
    _set_neurons(model, mlp, [torch.cat(each)[kept] for each in zip(own, offered, strict=True)])


def _regression(
    walk: Layerwise, layer: str, offered: Neurons, stream: Stream, goal: Stream, weights: Stream
) -> Reading:
    """From the MLP's own neurons and the offered ones to what the stream lacks."""
    model, mlp = walk.model, walk.layout.mlps[layer]
    own, path, count = _neurons(model, mlp), mlp.reader.module, 0
    width, channels = own[-1].shape
    gram, cross, squares = map(
        own[-1].new_zeros, [(2 * width, 2 * width), (2 * width, channels), (channels,)]
    )
    with watching(model, [path]) as seen:
        for number, (mask, weight) in enumerate(zip(walk.masks, weights, strict=True)):
            _set_neurons(model, mlp, offered)
            walk.step(layer, number, stream[number])
            others = seen[path][0][mask]
            _set_neurons(model, mlp, own)
            errors = (goal[number] - walk.step(layer, number, stream[number]))[mask]
            errors = (errors - product(others.T, offered[-1])) * weight[mask]
            rows, count = torch.cat([seen[path][0][mask], others], 1) * weight[mask], count + len(errors)
            for start in range(0, len(gram), _BAND):
                gram[start : start + _BAND] += product(rows[:, start : start + _BAND], rows)
            cross += product(rows, errors)
            squares += (goal[number] * weight)[mask].square().sum(0)
    factor = ridge_factor(gram, count / width)
    del gram
    inverse = torch.cholesky_inverse(factor)
    fitted = torch.cat([own[-1], offered[-1]]) + inverse @ cross
    return Reading(fitted.T * channel_weights(squares)[:, None], inverse)


def _are_alike(model: nn.Module, host: Part, donor: Part) -> bool:
    shapes = [[each.shape for each in _neurons(model, part)] for part in (host, donor)]
    return host.is_direct and donor.is_direct and shapes[0] == shapes[1]


def _biases(model: nn.Module, part: Part) -> list[Tensor]:
    found = (model.get_submodule(op.module).bias for op in part.writers)
    return [each for each in found if isinstance(each, Tensor)]


def _neurons(model: nn.Module, part: Part) -> Neurons:
    """A fused writer has a section of gates and one of values, which become a second axis."""
    reader = matrix(model, part.reader.module).T
    written = [*(matrix(model, op.module) for op in part.writers), *_biases(model, part)]
    return [*(each.detach().unflatten(0, (-1, len(reader))).transpose(0, 1) for each in written), reader]


def _set_neurons(model: nn.Module, part: Part, neurons: Neurons) -> None:
    """No tensor is written to, since the uncut model may share it."""
    written = [each.transpose(0, 1).flatten(0, 1) for each in neurons[:-1]]
    for op, values in zip((part.reader, *part.writers), (neurons[-1].T, *written), strict=False):
        model.get_parameter(f"{op.module}.weight").data = as_weight(model, op.module, values)
    for bias, values in zip(_biases(model, part), written[len(part.writers) :], strict=True):
        bias.data = values.contiguous()
