"""The ways to make a model cheaper."""

from typing import TYPE_CHECKING

from ..registry import Registry

if TYPE_CHECKING:
    from torch import nn

    from .move import Move

# In the order that they are applied.
MOVES: "Registry[type[Move]]" = Registry(
    "moves",
    __name__,
    {
        "size": "size:Size",
        "margins": "size:Margins",
        "width": "width:Width",
        "rank": "rank:Rank",
        "depth": "depth:Depth",
    },
)
ALL_MOVES = ("size", "width", "rank", "depth")  # What `all` means. None makes a model blind to some input.

# A language model has these in their place.
CAUSAL_MOVES: "Registry[type[Move]]" = Registry(
    "causal_moves",
    "infoprune.language",
    {
        "width": "width:EvenWidth",
        "depth": "depth:Layers",
        "sublayers": "depth:Sublayers",
        "vocabulary": "vocabulary:Vocabulary",
    },
)


def move_names() -> list[str]:
    return list(dict.fromkeys([*MOVES, *CAUSAL_MOVES]))


def moves_for(model: "nn.Module") -> "Registry[type[Move]]":
    from ..language.notes import is_causal  # Naming the moves must not import torch.

    return CAUSAL_MOVES if is_causal(model) else MOVES
