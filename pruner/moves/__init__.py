"""The ways to make a model cheaper."""

from typing import TYPE_CHECKING

from ..table import Table

if TYPE_CHECKING:
    from .base import Move

# In the order that they are applied.
MOVES: "Table[type[Move]]" = Table(
    __name__, {"size": "size:Size", "width": "width:Width", "rank": "rank:Rank", "depth": "depth:Depth"}
)
