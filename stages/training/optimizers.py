"""Optimizers and learning rates."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import nn, optim

from infoprune.forward.modes import batch_norms

from ..workers.parallel import is_shard
from .deadline import Deadline
from .muon import Muon


class _Choice(NamedTuple):
    make: Callable[..., optim.Optimizer]
    lr: float  # For a network with BatchNorm.
    weight_decay: float = 0.0


OPTIMIZERS = {
    "muon": _Choice(Muon, 0.01),
    "sgd": _Choice(partial(optim.SGD, momentum=0.9, nesterov=True, fused=True), 0.02, 5e-4),
    "adam": _Choice(partial(optim.Adam, fused=True), 0.003),
    "adamw": _Choice(partial(optim.AdamW, fused=True), 0.003, 0.01),
    "radam": _Choice(optim.RAdam, 0.003),
    "rmsprop": _Choice(optim.RMSprop, 0.001),
    "adagrad": _Choice(optim.Adagrad, 0.01),
    "adadelta": _Choice(optim.Adadelta, 1.0),
}
_ADAM_PER_MUON = 0.25  # The rate of biases, norms, thin matrices and the head, relative to Muon's.
_THINNEST_MATRIX = 16
_WITHOUT_BATCH_NORM = 0.1


@dataclass(frozen=True)
class Schedule:
    epochs: float
    optimizer: str
    lr: float
    weight_decay: float | None = None
    schedule: str = "linear"
    warmup: float = 0.05
    milestones: tuple[float, ...] = ()
    adascale: bool = False  # The epochs and the rate are then those for a batch of one pass.
    deadline: Deadline | None = None  # The epochs are then a first guess.
    until_plateau: bool = False  # The epochs are then the fewest.

    def rate_factor(self, step: int, steps: int) -> float:
        """The share of the peak rate at `step`, counted from 0."""
        rising = round(self.warmup * steps)
        if step < rising:
            return (step + 1) / (rising + 1)
        falling = (step - rising) / (steps - rising)
        return {
            "linear": 1 - falling,
            "cosine": (1 + math.cos(math.pi * falling)) / 2,
            "step": 0.1 ** (3 * step // steps),
            "multistep": 0.1 ** sum(step >= milestone * steps for milestone in self.milestones),
        }[self.schedule]

    def optimizers(self, model: nn.Module, head: str | None) -> list[optim.Optimizer]:
        choice = OPTIMIZERS[self.optimizer]
        decay = choice.weight_decay if self.weight_decay is None else self.weight_decay
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        if self.optimizer != "muon":
            matrices = [each for each in trained.values() if each.ndim > 1]
            vectors = [each for each in trained.values() if each.ndim <= 1]
            groups = [{"params": matrices, "weight_decay": decay}, {"params": vectors, "weight_decay": 0.0}]
            # The fused SGD kernel takes no shards.
            unfused = self.optimizer == "sgd" and any(map(is_shard, trained.values()))
            return [choice.make(groups, lr=self.lr, **({"fused": False} if unfused else {}))]
        hidden = [
            name
            for name, each in trained.items()
            if each.ndim > 1
            and min(len(each), each.numel() // len(each)) >= _THINNEST_MATRIX
            and name != f"{head}.weight"
        ]
        weights = [trained.pop(name) for name in hidden]
        optimizers: list[optim.Optimizer] = [Muon(weights, self.lr, decay)] if weights else []
        if trained:
            optimizers.append(optim.Adam(trained.values(), self.lr * _ADAM_PER_MUON, fused=True))
        return optimizers


def scale_rate(optimizers: list[optim.Optimizer], head: nn.Module, scale: float) -> None:
    """Let a head whose outputs are `scale` times as large learn as it would in units of that."""
    own = set(head.parameters())
    for optimizer in optimizers:
        # SGD's steps also follow the gradient, which is smaller by as much.
        factor = scale**2 if isinstance(optimizer, optim.SGD) else scale
        for group in [each for each in optimizer.param_groups if own & {*each["params"]}]:
            moved = [each for each in group["params"] if each in own]
            group["params"] = [each for each in group["params"] if each not in own]
            optimizer.add_param_group({"params": moved, "lr": group["lr"] * factor, "weight_decay": 0.0})


def default_rate(optimizer: str, model: nn.Module, share: float | None) -> float:
    """Without a `share` of the usual rate, a network with no BatchNorm to absorb a step gets less."""
    return OPTIMIZERS[optimizer].lr * (share or (1 if batch_norms(model) else _WITHOUT_BATCH_NORM))
