"""Finding a model's units, and removing them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from .forward.inputs import Inputs
from .moves.depth import Depth
from .structure.branches import Cost
from .structure.graph import check_main_output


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
    """List a model's units in forward order.

    Args:
        model: Any module with skip connections. It is left unchanged.
        example: A batch that the model accepts: a tensor, or a tuple or dict of them.
    """
    return units_of(_depth(model, example))


def remove_units(model: nn.Module, names: Iterable[str], example: Inputs) -> nn.Module:
    """Return a smaller, trainable copy, checked against the original with these units silenced.

    Args:
        model: It is left unchanged.
        names: Of the units to remove, as `find_units` gives them.
        example: A batch that the model accepts.
    """
    return _depth(model, example).apply_checked([names] if isinstance(names, str) else list(names))


def _depth(model: nn.Module, example: Inputs) -> Depth:
    move = Depth(model, example)
    check_main_output(move.structure.graph)
    return move


def units_of(move: Any) -> list[Unit]:
    saving: Callable[[list[str]], Cost] = move.saving
    return [Unit(name, *saving([name]), not why, why) for name, why in move.candidates().items()]
