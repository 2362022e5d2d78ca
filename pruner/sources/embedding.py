"""An encoder that gives one vector for each sample, pooled as sentence-transformers does it."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..forward.padding import MASK, mask_of, pooled

POOLINGS = ("mean", "cls", "max", "mean_sqrt_len_tokens")


class Embedder(nn.Module):
    def __init__(self, base: nn.Module, pooling: str, normalise: bool) -> None:
        """`pooling` is one of `POOLINGS`, or "own" for an image model's pooled output."""
        super().__init__()
        self.base, self.pooling, self.normalise = base, pooling, normalise

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        vectors = self._pool(self.base(*args, **kwargs), kwargs | dict(zip([MASK], args[1:], strict=False)))
        return nn.functional.normalize(vectors, dim=1) if self.normalise else vectors

    def _pool(self, output: Any, inputs: dict[str, Any]) -> Tensor:
        if self.pooling == "own" and getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1)
        states, mask = output.last_hidden_state, mask_of(inputs)
        if self.pooling in ("cls", "own"):
            return states[:, 0]
        mask = torch.ones_like(states[..., 0], dtype=torch.bool) if mask is None else mask
        if self.pooling == "max":
            return states.masked_fill(~mask[..., None], -math.inf).amax(1)
        mean = pooled(states, mask)
        return mean if self.pooling == "mean" else mean * mask.sum(1, keepdim=True).to(mean).sqrt()
