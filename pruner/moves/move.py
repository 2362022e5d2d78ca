"""What a move is. The search knows nothing more of any."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from ..errors import first_line, raise_if_out_of_memory
from ..forward.inputs import Inputs
from ..structure.branches import Structure
from ..structure.discovery import analyse
from ..structure.graph import Op
from ..structure.layers import Layer, find_layers
from ..structure.recording import UnrecordableError
from .moments import Moments, Probe

# What becomes of each operation that changes: the layers in its place, or the share of it that is left.
Effect = dict[Op, tuple[Layer, ...] | float]


class Trial(NamedTuple):
    model: nn.Module  # Computes as if changed.
    unread: frozenset[int] = frozenset()  # The channels of its input that the head would no longer read.


class Work(NamedTuple):
    trials: float
    channels: Sequence[int] = ()  # Of each activation whose moments are gathered.
    solving: float = 0  # MACs that take as long as solving with those moments, per cubed channel.


class Move(ABC):
    """One kind of change to one model.

    A candidate is a named place. Its levels say how much may be left there, from most to least.
    """

    changes_weights = True
    rivalry: str | None = None  # Of the moves that share one, a stage takes a single option.
    interacts = False  # Whether an option's loss depends on which others of this move are taken.

    def __init__(self, model: nn.Module, example: Inputs, structure: Structure | None = None) -> None:
        self.model, self.example = model, example
        self.structure = structure or analyse(model, example)
        self.moments: Mapping[Probe, Moments] = {}  # Without them, a change gets only its shapes right.

    @cached_property
    def layers(self) -> dict[Op, Layer]:
        return find_layers(self.model, self.structure.graph)

    @property
    def lasting_loss(self) -> float:
        """How much of what a trial loses is left after retraining, relative to other moves."""
        return 1.0

    @classmethod
    def work(cls, units: int, layers: Sequence[Layer]) -> Work:
        """Estimate, for a forecast, what pricing this move takes in a model with these units and layers."""
        return Work(units)

    @abstractmethod
    def candidates(self) -> dict[str, str | None]:
        """Each name in forward order, with the reason why it cannot be changed, or None."""

    @abstractmethod
    def levels(self, name: str) -> list[int]:
        """How much may be left of a candidate, from most to least."""

    @abstractmethod
    def full_level(self, name: str) -> int:
        """The level that would leave everything."""

    @abstractmethod
    def effect(self, name: str, level: int) -> Effect:
        """What becomes of each operation, from which the cost follows."""

    def touched(self, name: str) -> Iterable[Op]:
        """The operations that a change here reaches."""
        return self.effect(name, self.levels(name)[0])

    def probes(self, name: str) -> list[Probe]:
        """The activations whose `moments` this candidate is chosen and repaired by."""
        return []

    def errors(self, name: str) -> np.ndarray | None:
        """The squared error that each level leaves where it is made, if that can be worked out."""
        return None

    def parts(self, name: str) -> np.ndarray | None:
        """For a candidate made of parts, the error once each part, and all that go before it, are gone."""
        return None

    def change(self, name: str, level: int) -> Any:
        """What a plan says of this level, as plain JSON."""
        return level

    @abstractmethod
    def tried(self, name: str, level: int) -> AbstractContextManager[Trial]:
        """For a while, give a model that computes as if it were changed."""

    @abstractmethod
    def apply(self, changes: Mapping[str, Any]) -> nn.Module:
        """A changed copy of the model."""

    def apply_checked(self, changes: Mapping[str, Any]) -> nn.Module:
        """As `apply`, for the cut that a stage keeps, with whatever check is too slow for every trial."""
        return self.apply(changes)


def failures(names: Sequence[str], check: Callable[[Sequence[str]], object]) -> dict[str, str]:
    """Bisect down to the candidates for which `check` raises, and give each its reason."""
    try:
        if names:
            check(names)
        return {}
    except Exception as error:  # The user's own code ran here, and may raise anything.
        raise_if_out_of_memory(error)
        cause = f"the model's code fails after that change ({first_line(error.__cause__ or error)})"
        reason = str(error) if isinstance(error, UnrecordableError) else cause
    half = len(names) // 2
    return failures(names[:half], check) | failures(names[half:], check) if half else {names[0]: reason}


def aligned_levels(whole: int, wanted: Sequence[float], width: int = 1) -> list[int]:
    """Counts below `whole` near the wanted ones, of parts of this width, in multiples that kernels like."""
    multiple = 16 if whole * width >= 96 else 8
    step = multiple // int(np.gcd(multiple, width))
    counts = {step * max(1, round(each / step)) for each in wanted}
    return sorted((count for count in counts if count < whole), reverse=True)
