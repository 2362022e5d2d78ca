"""The ways to make a model cheaper. The search knows only `Move`, and `load` only `replay`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

from torch import nn

from ..forward.inputs import Inputs
from ..structure.branches import Cost
from ..structure.discovery import analyse
from ..table import Table


class Move(ABC):
    """One kind of change to one model. Each possible change is a candidate, known by its name."""

    def __init__(self, model: nn.Module, example: Inputs) -> None:
        self.model, self.example, self.structure = model, example, analyse(model, example)

    @abstractmethod
    def candidates(self) -> dict[str, str | None]:
        """Each name in forward order, with the reason why it cannot be applied, or None."""

    @abstractmethod
    def unit_of(self, name: str) -> str:
        """The first unit that a candidate changes. The search runs what is before it only once."""

    @abstractmethod
    def saving(self, names: Sequence[str]) -> Cost: ...

    @abstractmethod
    def tried(self, name: str) -> AbstractContextManager[set[int]]:
        """Make the model compute as if changed. Yields the channels that the head would not read."""

    @abstractmethod
    def apply(self, names: Sequence[str]) -> nn.Module:
        """A changed copy of the model."""


MOVES: Table[type[Move]] = Table(__name__, {"depth": "depth:Depth"})


def replay(model: nn.Module, plan: Mapping[str, Sequence[str]], example: Inputs) -> nn.Module:
    """Apply a plan, which is plain JSON: the candidates of each move, in order."""
    for move, names in plan.items():
        if names:
            model = MOVES[move](model, example).apply(names)
    return model
