"""AdaScale's gain (Johnson et al., arXiv 2007.05105): how many small steps one large step is worth."""

import math
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from ..workers.group import Workers
from ..workers.parallel import is_shard, whole

_MEMORY = 1000  # The averages span about this many passes.
_LEAST_VARIANCE = 1e-30


class Gain:
    """`(σ² + μ²) / (σ²/S + μ²)`, for the variance and the squared mean of the gradients of `S` passes."""

    def __init__(self, model: nn.Module, passes: int, workers: Workers) -> None:
        self.passes, self.workers, self.model = passes, workers, model
        self.value = 1.0
        self.averages = [0.0, 0.0]  # Of σ² and μ². They start low alike, which their ratio does not feel.
        self.squares = torch.zeros((), dtype=torch.float64, device=workers.device)
        self.weight = 0.0
        self.hooks, self.watched = ExitStack(), set[int]()
        # A sharded parameter is whole, and gets a pass's own gradient, only while its block runs.
        for module in model.modules():
            self.hooks.enter_context(module.register_forward_pre_hook(self._watch))

    def expect(self, share: float, scale: float) -> None:
        """The next backward pass is of a loss with this share of the step, times `scale`."""
        self.weight = 1 / (share * scale**2) if share else 0

    def update(self) -> float:
        """Once the step's gradients are averaged and unscaled. A step that overflowed changes nothing."""
        mean_square = float(self.workers.gathered(np.array([self.squares.item()])).sum())
        self.squares.zero_()
        grads = [each.grad for each in self.model.parameters() if each.grad is not None]
        square_of_mean = float(whole(nn.utils.get_total_norm(grads))) ** 2
        if math.isfinite(mean_square + square_of_mean):
            variance = max(_LEAST_VARIANCE, (mean_square - square_of_mean) * self.passes / (self.passes - 1))
            now, kept = (
                (variance, max(0, square_of_mean - variance / self.passes)),
                max(0, 1 - self.passes / _MEMORY),
            )
            self.averages = [
                kept * old + (1 - kept) * new for old, new in zip(self.averages, now, strict=True)
            ]
            self.value = sum(self.averages) / (self.averages[0] / self.passes + self.averages[1])
        return self.value

    def close(self) -> None:
        self.hooks.close()

    def _watch(self, module: nn.Module, _args: object) -> None:
        for parameter in module.parameters():
            if parameter.requires_grad and not is_shard(parameter) and id(parameter) not in self.watched:
                self.watched.add(id(parameter))
                self.hooks.enter_context(parameter.register_hook(self._add))

    def _add(self, grad: Tensor) -> None:
        self.squares += self.weight * torch.linalg.vector_norm(grad).double().square()
