"""A causal model in two parts. Its logits are tokens × vocabulary, so only a few rows exist at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..errors import InputError
from ..forward.inputs import Inputs
from ..forward.logits import Logits
from ..forward.modes import measuring
from ..forward.outputs import agree
from .notes import own_ids

LABELS, UNCOUNTED = "labels", -100  # In a batch: the token that follows each place, where that counts.
_VALUES_AT_ONCE = 2**22


def states_of(model: Any, ids: Tensor) -> Tensor:
    """What the head reads, for the model's own ids. Padding is on the right, so no real token sees it."""
    return model.base_model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)[0]


class States(Logits):
    """The same for a batch of the starting model's ids."""

    def forward(self, inputs: Inputs) -> Tensor:
        return states_of(self.model, own_ids(self.model, inputs["input_ids"]))


@dataclass(frozen=True)
class Head:
    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1
    cap: float | None = None

    @classmethod
    def of(cls, model: Any) -> "Head":
        layer, config = model.get_output_embeddings(), model.config
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        bias = None if layer.bias is None else layer.bias.detach()
        return cls(layer.weight.detach(), bias, scale, getattr(config, "final_logit_softcapping", None))

    def __call__(self, states: Tensor) -> Tensor:
        logits = functional.linear(states, self.weight, self.bias).float()
        logits = logits if self.scale == 1 else logits * self.scale
        return self.cap * torch.tanh(logits / self.cap) if self.cap else logits

    def to(self, device: torch.device, kind: torch.dtype = torch.float32) -> "Head":
        bias = None if self.bias is None else self.bias.to(device, kind)
        return Head(self.weight.to(device, kind), bias, self.scale, self.cap)

    def parts(self, rows: int) -> Iterator[slice]:
        step = max(64, _VALUES_AT_ONCE // len(self.weight))
        return (slice(start, start + step) for start in range(0, rows, step))


def trial_ids(model: nn.Module, length: int = 8) -> Tensor:
    """A batch of one text, to compare two forms of a model on."""
    return torch.arange(5, 5 + length, device=next(model.parameters()).device)[None]


def check_head(model: nn.Module) -> None:
    ids = trial_ids(model)
    with measuring(model):
        expected, own = model(input_ids=ids).logits, Head.of(model)(states_of(model, ids))
    if not expected.isfinite().all():
        raise InputError("The model's output holds NaN or infinite values. Check its weights.")
    if not agree(own, expected):
        raise InputError(f"{type(model).__name__} has more than a linear head, which is not supported.")
