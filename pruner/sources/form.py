"""What stands around a `transformers` model: its head, and what sentence-transformers adds to it."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..forward.padding import MASK, mask_of, pooled
from ..runs.records import Output

_KEY = "_infoprune"  # In the stored config.


@dataclass(frozen=True)
class Form:
    """With the model's config, all that it takes to build the model without the hub."""

    factory: str = "AutoModelForImageClassification"
    output: Output | None = None  # If it does not follow from the factory.
    pooling: str | None = None  # Modes of sentence-transformers joined by "+", or an image model's "own".
    normalise: bool = False
    dimensions: int | None = None  # How many of an embedding's are kept.
    prompt: str = ""
    similarity: str = "cosine"
    unpooled: int = 0  # The leading tokens that pooling leaves out.
    activation: str | None = None  # The class in `torch.nn` that the logits go through.
    revision: str | None = None
    files: dict[str, Any] = field(default_factory=dict)  # Those of sentence-transformers, for the export.

    @classmethod
    def stored_in(cls, config: dict[str, Any] | None) -> "Form":
        return cls(**(config or {}).get(_KEY, {}))

    def stored(self) -> dict[str, Any]:
        return {_KEY: asdict(self)}

    @property
    def gives(self) -> Output:
        usual: Output = "tokens" if "Token" in self.factory else "classes"
        return self.output or ("embedding" if self.pooling else usual)

    def around(self, model: nn.Module) -> nn.Module:
        return Finished(model, self) if self.pooling or self.activation else model


class Finished(nn.Module):
    """Turns its base's output into the answer: a vector for each sample, or activated scores."""

    def __init__(self, base: nn.Module, form: Form) -> None:
        super().__init__()
        self.base, self.form = base, form
        self.activation = getattr(nn, form.activation)() if form.activation else None

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        output, form = self.base(*args, **kwargs), self.form
        if self.activation is not None:
            return self.activation(output.logits)
        if form.pooling == "own" and getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1)
        states, mask = output.last_hidden_state, mask_of(kwargs | dict(zip([MASK], args[1:], strict=False)))
        mask = torch.ones_like(states[..., 0], dtype=torch.bool) if mask is None else mask
        parts = [_pool(mode, states, mask, form.unpooled) for mode in str(form.pooling).split("+")]
        vectors = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        vectors = nn.functional.normalize(vectors, dim=1) if form.normalise else vectors
        return vectors[:, : form.dimensions] if form.dimensions else vectors


def _pool(mode: str, states: Tensor, mask: Tensor, unpooled: int) -> Tensor:
    if mode in ("cls", "own") and not unpooled:
        return states[:, 0]
    places = mask.long().cumsum(1)  # From 1, since padding is on the right.
    if unpooled:  # The last token stays, so that no sample is left without any.
        mask = mask & ((places > unpooled) | (places == places[:, -1:]))
    if mode == "max":
        return states.masked_fill(~mask[..., None], -math.inf).amax(1)
    if mode == "weightedmean":
        weights = (places * mask).to(states)
        return (states * weights[..., None]).sum(1) / weights.sum(1, keepdim=True)
    if mode in ("cls", "lasttoken"):
        mask = mask & (mask.long().cumsum(1) == 1 if mode == "cls" else places == places[:, -1:])
    mean = pooled(states, mask)
    return mean * mask.sum(1, keepdim=True).to(mean).sqrt() if mode == "mean_sqrt_len_tokens" else mean
