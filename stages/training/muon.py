"""Muon (Jordan et al., 2024), with each step sized relative to the weights that it changes."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from infoprune.forward.kernels import products

from ..workers.parallel import is_shard, sharded_like, whole

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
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
                for weight, direction in zip(weights, directions, strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    change, norm = (
                        sharded_like(direction.view(weight.shape), weight),
                        self.state[weight]["norm"],
                    )
                    weight.addcmul_(change, norm, value=-group["lr"])

    def _direction(self, weight: Tensor) -> Tensor:
        assert weight.grad is not None
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
            state["norm"] = whole(weight).norm().clamp(min=_SMALLEST_RMS * weight.numel() ** 0.5)
        state["momentum"].mul_(_MOMENTUM).add_(weight.grad)
        return whole(weight.grad.add(state["momentum"], alpha=_MOMENTUM)).flatten(1)


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Each matrix with its singular values made about equal, scaled to norm 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    wide = _unit_norm(matrices.mT if tall else matrices)
    first, second, third = _NEWTON_SCHULZ
    # Iterating on the small Gram matrix touches the wide one only twice.
    gram = products(wide, wide.mT)
    factors: list[Tensor] = []
    for _ in range(_ITERATIONS):
        gram = products(products(factors[-1], gram), factors[-1]) if factors else gram
        factors.append(products(gram, gram).mul_(third).add_(gram, alpha=second))
        factors[-1].diagonal(dim1=1, dim2=2).add_(first)
    wide = products(functools.reduce(products, reversed(factors)), wide)
    return _unit_norm(wide.mT if tall else wide).contiguous()


def _unit_norm(matrices: Tensor) -> Tensor:
    return matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-20)
