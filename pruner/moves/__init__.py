"""The ways to make a model cheaper."""

from typing import TYPE_CHECKING

from ..registry import Registry

if TYPE_CHECKING:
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
