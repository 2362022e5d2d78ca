"""Every change that the moves offer, and what each does to the model's cost."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import nn

from ..forward.inputs import Inputs
from ..moves import MOVES
from ..moves.base import Effect, Move
from ..saved.records import Cut
from ..structure.discovery import analyse
from ..structure.graph import Graph, Op
from ..structure.layers import Layer

_LEAST_SAVING = 0.001  # Of the model's cost. A place that cannot save this much is not worth pricing.
_LEAST_BESIDE_LAYERS = 0.1  # The share of a model's time that goes to all but its layers.
_MACS_PER_VALUE = 32  # About as slow as passing once over a value.


class Place(NamedTuple):
    move: str
    name: str


class Option(NamedTuple):
    place: Place
    level: int


class Costs(NamedTuple):
    of_ops: np.ndarray  # As shares of the whole.
    of_layer: Callable[[Layer], float]  # On any scale.
    counts_weights: bool = False


def moves_on(model: nn.Module, example: Inputs, names: Iterable[str]) -> dict[str, Move]:
    structure = analyse(model, example)
    return {name: MOVES[name](model, example, structure) for name in names}


def open_effects(moves: Mapping[str, Move], is_kept: Callable[[str], bool]) -> dict[Option, Effect]:
    """Of every option that can be taken, and that changes no unit or layer that is to be kept."""
    structure, effects = next(iter(moves.values())).structure, {}
    kept = {op for op in structure.graph.ops if is_kept(op.module)}
    kept |= {op for name, branch in structure.branches.items() if is_kept(name) for op in branch.ops}
    for move_name, move in moves.items():
        for name, reason in move.candidates().items():
            for level in [] if reason or is_kept(name) else move.levels(name):
                effect = move.effect(name, level)
                if not kept & (_reshaped(effect, move.layers) | {op for op in effect if effect[op] == 0}):
                    effects[Option(Place(move_name, name), level)] = effect
    return effects


def _reshaped(effect: Effect, layers: Mapping[Op, Layer]) -> set[Op]:
    """The layers whose weights get another shape."""
    return {
        op for op, left in effect.items() if isinstance(left, tuple) and left[0].params != layers[op].params
    }


def shapes_in(layers: Mapping[Op, Layer], effects: Mapping[Option, Effect]) -> list[Layer]:
    """Each layer is followed by what may become of it, so that those are timed at about the same moment."""
    shapes = {op: [layer] for op, layer in layers.items()}
    for effect in effects.values():
        for op, left in effect.items():
            shapes.get(op, []).extend(left if isinstance(left, tuple) else ())
    return list(dict.fromkeys(layer for each in shapes.values() for layer in each))


def counted_costs(graph: Graph, kind: str) -> Costs:
    """In `macs` or `params`."""
    params = [sum(graph.sizes[name] / graph.uses[name] for name in op.parameters) for op in graph.ops]
    counts = np.array([op.macs for op in graph.ops] if kind == "macs" else params)
    return Costs(counts / max(1, getattr(graph, kind)), lambda layer: getattr(layer, kind), kind == "params")


def timed_costs(
    graph: Graph, layers: Mapping[Op, Layer], ms: Mapping[Layer, float], whole_ms: float
) -> Costs:
    """The time that the layers leave unexplained is spread over the other operations by their size."""
    own = np.array([ms[layers[op]] if op in layers else 0.0 for op in graph.ops])
    sizes = np.array([math.prod(op.shape) + op.macs / _MACS_PER_VALUE for op in graph.ops])
    sizes *= [op.from_input and op not in layers for op in graph.ops]
    beside = max(whole_ms - own.sum(), _LEAST_BESIDE_LAYERS * own.sum())
    costs = own + beside * sizes / sizes.sum()
    return Costs(costs / costs.sum(), lambda layer: max(ms[layer], 1e-4))


class Menu:
    """The options that are worth having. A set of them leaves each operation the product of their factors."""

    def __init__(self, moves: Mapping[str, Move], effects: Mapping[Option, Effect], costs: Costs) -> None:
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
            self.reshaped[option.place] = _reshaped(effect, layers)
            counts = moves[option.place.move].changes_weights or not costs.counts_weights
            if counts and self.costs @ (1 - factors) > 0:
                self.factors[option] = factors
        worthy = {option.place for option in self.factors if self.saving(option) >= _LEAST_SAVING}
        self.factors = {option: each for option, each in self.factors.items() if option.place in worthy}
        self.places: dict[Place, list[int]] = {}  # Each with its levels, from most to least.
        for place, level in self.factors:
            self.places.setdefault(place, []).append(level)

    def saving(self, option: Option) -> float:
        return float(self.costs @ (1 - self.factors[option]))

    def share_left(self, options: Iterable[Option]) -> float:
        left = math.prod((self.factors[each] for each in options), start=np.ones(len(self.costs)))
        return 1 - float(self.costs @ (1 - left))

    def clash(self, first: Place, second: Place) -> bool:
        """Rivals clash. So does a factored layer: its price holds only for its present channels."""
        are_rivals = first.move == second.move and self.moves[first.move].is_one_choice
        shared = self.reshaped[first] & self.reshaped[second]
        return first != second and (are_rivals or bool(shared and {first, second} & self.splits))

    def cuts(self, options: Sequence[Option]) -> list[Cut]:
        chosen = [each for each in self.factors if each in options]
        changes = {
            name: {
                place.name: self.moves[name].change(place.name, level)
                for place, level in chosen
                if place.move == name
            }
            for name in MOVES
        }
        return [Cut(name, each) for name, each in changes.items() if each]
