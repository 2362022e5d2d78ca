"""Muon (Jordan et al., 2024), with each step sized relative to the weights that it changes."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from infoprune.forward.kernels import products

from ..workers.parallel import is_shard, sharded_like, whole

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_BAND = 128  # Rows that are made orthogonal to each other. The time grows with it.
_MOMENTUM = 0.7
_SMALLEST_RMS = 1e-3  # Lets a weight that starts at zero move.


class Muon(torch.optim.Optimizer):
    """Moves each weight matrix by `lr` times its norm, along its orthogonalised momentum.

    A rate that is a share of the weights means the same for every checkpoint, however it was scaled.
    """

    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape: dict[object, list[Tensor]] = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    # Sharded weights go one by one, since each is needed whole.
                    by_shape[id(weight) if is_shard(weight) else weight.shape].append(weight)
            for weights in by_shape.values():
                directions = _orthogonalised(torch.stack([self._direction(weight) for weight in weights]))
                lengths = torch.linalg.matrix_norm(directions).clamp(min=1e-20)
                for weight, direction, length in zip(weights, directions, lengths, strict=True):
                    if group["weight_decay"]:
                        weight.mul_(1 - group["lr"] * group["weight_decay"])
                    change = direction.reshape(weight.movedim(1, -1).shape).movedim(-1, 1)
                    size = self.state[weight]["norm"] / length
                    weight.addcmul_(sharded_like(change, weight), size, value=-group["lr"])

    def _direction(self, weight: Tensor) -> Tensor:
        """As a matrix. The order of its columns is free, and with the channels last it needs no copy."""
        assert weight.grad is not None
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
            state["norm"] = whole(weight).norm().clamp(min=_SMALLEST_RMS * weight.numel() ** 0.5)
        torch.add(weight.grad, state["momentum"], alpha=_MOMENTUM, out=state["momentum"])
        return whole(weight.grad.add(state["momentum"], alpha=_MOMENTUM)).movedim(1, -1).flatten(1)


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Each matrix with its singular values brought near 1, band by band along its shorter side."""
    count, rows, columns = matrices.shape
    if rows > columns:
        return _orthogonalised(matrices.mT).mT
    bands = math.ceil(rows / _BAND)
    padded = functional.pad(matrices, (0, 0, 0, -rows % bands)) if rows % bands else matrices
    return _newton_schulz(padded.reshape(count * bands, -1, columns)).view(count, -1, columns)[:, :rows]


def _newton_schulz(wide: Tensor) -> Tensor:
    first, second, third = _NEWTON_SCHULZ
    # Iterating on the small Gram matrix touches the wide one only twice.
    gram = products(wide, wide.mT)
    squares = gram.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1e-30)[:, None, None]
    gram, factors = gram / squares, list[Tensor]()
    for _ in range(_ITERATIONS):
        gram = products(products(factors[-1], gram), factors[-1]) if factors else gram
        factors.append(products(gram, gram).mul_(third).add_(gram, alpha=second))
        factors[-1].diagonal(dim1=1, dim2=2).add_(first)
    return products(functools.reduce(products, reversed(factors)) / squares.sqrt(), wide)
