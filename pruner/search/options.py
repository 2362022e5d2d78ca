"""Every change that the moves offer, and what each does to the model's cost."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from ..forward.inputs import Inputs
from ..moves import move_names, moves_for
from ..moves.move import Effect, Move
from ..runs.records import Cut
from ..structure.discovery import analyse
from ..structure.graph import Op
from ..structure.layers import Layer, is_transposed
from .costs import Costs
from .protection import is_protected

_LEAST_SAVING = 0.001  # Of the model's cost. A place that cannot save this much is not worth pricing.


class Place(NamedTuple):
    move: str
    name: str


class Option(NamedTuple):
    place: Place
    level: int


def moves_on(model: nn.Module, example: Inputs, names: Iterable[str]) -> dict[str, Move]:
    """Those of these that are for this kind of model."""
    structure, kinds = analyse(model, example), moves_for(model)
    return {name: kinds[name](model, example, structure) for name in names if name in kinds}


def open_effects(moves: Mapping[str, Move], keep: Sequence[str]) -> dict[Option, Effect]:
    """The effect of every option that can be taken, and that leaves alone what the patterns protect."""
    structure, effects = next(iter(moves.values())).structure, {}
    units = {
        op for name, branch in structure.branches.items() if is_protected(name, keep) for op in branch.ops
    }
    # A pattern for units, such as *.0, does not also hold back each unit with a layer of that name in it.
    of_layers = [each for each in keep if not any(is_protected(name, [each]) for name in structure.branches)]
    fixed, needed = (
        units | {op for op in structure.graph.ops if is_protected(op.module, patterns)}
        for patterns in (keep, of_layers)
    )
    for move_name, move in moves.items():
        for name, reason in move.candidates().items():
            for level in [] if reason or is_protected(name, keep) else move.levels(name):
                effect = move.effect(name, level)
                if not fixed & _reshaped(effect, move) and all(effect.get(op) != 0 for op in needed):
                    effects[Option(Place(move_name, name), level)] = effect
    return effects


def _reshaped(effect: Effect, move: Move) -> set[Op]:
    """The layers whose weights get another shape."""
    shapes = {op: left[0] for op, left in effect.items() if isinstance(left, tuple)}
    thinned = {op for op, left in effect.items() if is_transposed(op) and left and move.changes_weights}
    return thinned | {op for op, left in shapes.items() if left.params != move.layers[op].params}


def shapes_in(layers: Mapping[Op, Layer], effects: Mapping[Option, Effect]) -> list[Layer]:
    """Each layer is followed by what may become of it, so that those are timed at about the same moment."""
    shapes = {op: [layer] for op, layer in layers.items()}
    for effect in effects.values():
        for op, left in effect.items():
            shapes.get(op, []).extend(left if isinstance(left, tuple) else ())
    return list(dict.fromkeys(layer for each in shapes.values() for layer in each))


class Menu:
    """The options that are worth having. A set of them leaves each operation the product of their factors."""

    def __init__(
        self, moves: Mapping[str, Move], effects: Mapping[Option, Effect], costs: Costs, every: bool = False
    ) -> None:
        """With `every`, options that save next to nothing stay too."""
        self.moves, self.costs = moves, costs.of_ops
        self.factors: dict[Option, np.ndarray] = {}
        self.splits: set[Place] = set()  # Those that put two layers for one.
        self.reshaped: dict[Place, set[Op]] = {}
        for option, effect in effects.items():
            factors, layers = np.ones(len(self.costs)), moves[option.place.move].layers
            for op, left in effect.items():
                if not isinstance(left, tuple):
                    factors[op.index] = left
                    continue
                factors[op.index] = sum(map(costs.of_layer, left)) / costs.of_layer(layers[op])
                if len(left) > 1:
                    self.splits.add(option.place)
            self.reshaped[option.place] = _reshaped(effect, moves[option.place.move])
            counts = moves[option.place.move].changes_weights or not costs.counts_weights
            if every or (counts and self.costs @ (1 - factors) > 0):
                self.factors[option] = factors
        worthy = {option.place for option in self.factors if every or self.saving(option) >= _LEAST_SAVING}
        self.options = [option for option in self.factors if option.place in worthy]
        self.places: dict[Place, list[int]] = {}  # Each with its levels, from most to least.
        for place, level in self.options:
            self.places.setdefault(place, []).append(level)

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        """The costs as `choose_cut` takes them, less the target."""
        places, count = list(self.places), len(self.places)
        return {
            "operations": self.costs,
            "factors": np.reshape([self.factors[each] for each in self.options], (-1, len(self.costs))),
            "places": np.array([places.index(each.place) for each in self.options], dtype=np.int64),
            "clashes": np.array([self._clash(*pair) for pair in product(places, places)], bool).reshape(
                count, count
            ),
        }

    def saving(self, option: Option) -> float:
        return float(self.costs @ (1 - self.factors[option]))

    def share_left(self, rows: Iterable[int]) -> float:
        return 1 - float(self.costs @ (1 - self.arrays["factors"][list(rows)].prod(0)))

    def cuts(self, rows: Iterable[int]) -> list[Cut]:
        """The plan for the options at these positions."""
        changes: dict[str, dict[str, Any]] = {name: {} for name in move_names()}
        # Those that interact keep their order. Others go forward, as one's repair may reach the next.
        for row in sorted(
            rows, key=lambda row: 0 if self.moves[self.options[row].place.move].interacts else row
        ):
            (move, name), level = self.options[row]
            changes[move][name] = self.moves[move].change(name, level)
        return [Cut(name, each) for name, each in changes.items() if each]

    def _clash(self, first: Place, second: Place) -> bool:
        """Rivals clash. So does a factored layer: its price holds only for its present channels."""
        own, other = (self.moves[each.move].rivalry for each in (first, second))
        shared = self.reshaped[first] & self.reshaped[second]
        return first != second and bool((own and own == other) or (shared and {first, second} & self.splits))
