"""Finding a model's units, and removing them."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from .forward.inputs import Inputs
from .moves.depth import Depth


@dataclass(frozen=True)
class Unit:
    """A branch that a skip connection goes around.

    Attributes:
        name: The block's module path, with a suffix where a block has several units.
        macs: Multiply-accumulates per image that removing only this unit saves.
        params: Parameters that removing only this unit saves.
        removable: Whether `remove_units` accepts it.
        reason: Why not, or None.
    """

    name: str
    macs: int
    params: int
    removable: bool
    reason: str | None


def find_units(model: nn.Module, example: Inputs) -> list[Unit]:
    """The model's units in forward order. `example` is a batch that the model accepts."""
    return units_of(Depth(model, example))


def remove_units(model: nn.Module, names: Iterable[str], example: Inputs) -> nn.Module:
    """A smaller, trainable copy of `model`, checked against the original with these units silenced."""
    return Depth(model, example).apply_checked([names] if isinstance(names, str) else list(names))


def units_of(move: Depth) -> list[Unit]:
    return [Unit(name, *move.saving([name]), not why, why) for name, why in move.candidates().items()]
