"""What a causal model and its copies carry beside their weights."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

_NOTES = "_infoprune_causal"


@dataclass(frozen=True, eq=False)
class Notes:
    stored_type: torch.dtype  # Of its files. In memory it is float32.
    tokenizer: Any = None  # The starting model's.
    kept: Tensor | None = None  # The starting model's number for each token, if some are gone. They ascend.
    skipped: tuple[str, ...] = ()  # The attentions and MLPs that are gone from layers that stay.

    def __deepcopy__(self, _memo: object) -> Self:
        return self


def set_notes(model: nn.Module, notes: Notes) -> None:
    vars(model)[_NOTES] = notes


def drop_notes(model: nn.Module) -> None:
    del vars(model)[_NOTES]


def notes_of(model: nn.Module) -> Notes:
    return vars(model)[_NOTES]


def is_causal(model: nn.Module) -> bool:
    return _NOTES in vars(model)


def own_ids(model: nn.Module, ids: Tensor) -> Tensor:
    """From the starting model's numbers for tokens to this one's. It must have kept them."""
    kept = notes_of(model).kept
    return ids if kept is None else torch.searchsorted(kept.to(ids.device), ids).clamp(max=len(kept) - 1)


@torch.no_grad()
def round_as_stored(model: nn.Module) -> None:
    """So that what is measured is what a file holds."""
    for weight in model.parameters():
        weight.copy_(weight.to(notes_of(model).stored_type))
