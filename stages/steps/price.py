"""What a stage's options cost, and what they lose. Workers share the trials, which are saved as they go."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn

from infoprune.forward.copying import copied
from infoprune.forward.frozen import to_fastest_layout
from infoprune.forward.inputs import in_layout
from infoprune.forward.resizing import as_taken
from infoprune.moves import MOVES
from infoprune.moves.move import Effect, Move
from infoprune.moves.plans import replay
from infoprune.search import ESTIMATORS
from infoprune.search.costs import Costs, timed_costs
from infoprune.search.options import Menu, Option, moves_on, shapes_in
from infoprune.search.pricing import price, trial_options
from infoprune.search.trials import Trials
from infoprune.structure.graph import Graph
from infoprune.structure.layers import find_layers

from ..console import progress
from ..data.images.views import draw_shifts
from ..data.rounds import draw_round
from ..store.stage import Stage
from ..workers.process import return_freed_memory
from ..workers.seeds import Draw, generator
from .config import SearchConfig
from .control import Control
from .cut import Cutter, observed_count

_TRIALS_AT_FULL_SIZE = 40  # With more, each gets fewer images, so that the time grows with the model's size.
_FEWEST_IMAGES = 32
_IMAGES_WITH_MAPS = 16  # Each has thousands of answers.
_TRIALS_PER_SAVE = 8


def trial_size(round_size: int, trials: int) -> int:
    return min(round_size, max(_FEWEST_IMAGES, round_size * _TRIALS_AT_FULL_SIZE // max(1, trials)))


def _gives_maps(graph: Graph) -> bool:
    return not graph.head and math.prod(graph.output.shape) > 2**13


def measured_costs(
    stage: Stage, control: Control, model: nn.Module, move: Move, effects: dict[Option, Effect]
) -> tuple[Costs, float]:
    """Time the model and every shape that its layers could take. Returns its speed-up so far as well."""
    clock, base = control.clock, control.base
    shapes, graph = shapes_in(move.layers, effects), move.structure.graph
    keys = [f"{clock.conditions}: {each}" for each in ("ms", "speed-up", *shapes)]
    planned = stage.numbered(0).manifest().timings  # A plan may have timed the uncut model's layers.

    def measure() -> list[float]:
        if not (base and stage.folder.plan(base.stage)) and planned.keys() >= set(keys):
            return [planned[key] for key in keys]
        # The base's own timing saves an export, if it is of the form in which cuts are timed.
        if base and (base.stage or not clock.int8) and not (base.int8 and base.int8.in_float):
            return [base.latency_ms, base.speedup, *clock.time_layers(shapes, graph.params, bool(base.int8))]
        ms, speedup, is_int8 = control.fastest_form(model)
        return [ms, speedup, *clock.time_layers(shapes, graph.params, is_int8)]

    whole, speedup, *table = stage.timings(keys, measure)
    return timed_costs(graph, move.layers, dict(zip(shapes, table, strict=True)), whole), speedup


@dataclass(frozen=True)
class Pricing:
    settings: SearchConfig
    cutter: Cutter
    shifts: bool  # As training does. On images that are all aligned, a coarser grid can pass by chance.

    def moves_on(self, model: nn.Module) -> dict[str, Move]:
        """The moves, on a copy that trials may change."""
        model, example = copied(model).eval(), as_taken(model, self.cutter.feed.example())
        to_fastest_layout(model, example)
        return moves_on(model, example, self.settings.shrink)

    def __call__(self, stage: Stage, menu: Menu, choose: Callable[[np.ndarray], list[int]]) -> np.ndarray:
        """The losses, as `[rounds, options]`."""
        workers, rounds = stage.workers, self.settings.rounds
        if not menu.options:
            return np.zeros((rounds, 0))
        checkpoints = stage.checkpoints("pricing")
        done: dict[str, torch.Tensor] = checkpoints.latest() or {}
        make, latest = self._trials(stage, menu), dict[tuple[Option, ...], Any]()

        def trials_after(taken: tuple[Option, ...]) -> Any:
            if taken not in latest:
                latest.clear()
                latest[taken] = make(taken)
            return latest[taken]

        def measure(taken: Sequence[Option], options: Sequence[Option]) -> np.ndarray:
            keys = {option: f"{len(taken)} {option}" for option in options}
            if left := [option for option in options if keys[option] not in done]:
                trials = trials_after(tuple(taken))
                left.sort(key=cache(trials.position))
            while left:
                return_freed_memory()
                some, left = (
                    left[: _TRIALS_PER_SAVE * workers.count],
                    left[_TRIALS_PER_SAVE * workers.count :],
                )
                rows = workers.share(some, lambda option: trials(option).ravel(), 2 * (1 + rounds))
                done.update({keys[option]: torch.tensor(row) for option, row in zip(some, rows, strict=True)})
                checkpoints.save(len(done), done)
                bar.update(len(some))
                stage.is_at("pricing")
            return np.stack([done[keys[option]].numpy().reshape(2, -1) for option in options])

        stage.is_at("pricing")
        with progress(f"Stage {stage.number}: pricing", None, "trial", len(done)) as bar:
            return price(menu, measure, choose)

    def passes(self, model: nn.Module, graph: Graph, units: int) -> float:
        """Its work for a stage, with the cut's, in forward passes of one sample."""
        layers, feed = list(find_layers(model, graph).values()), self.cutter.feed
        work = [MOVES[name].work(units, layers) for name in self.settings.shrink]
        trials = round(sum(each.trials for each in work))
        observed, rows = observed_count(feed, self.cutter.images)
        macs = sum(rows * side**2 + each.solving * side**3 for each in work for side in each.channels)
        tried = trials * trial_size(min(self.settings.round_size, len(feed)), trials)
        return tried + 2 * observed + macs / max(graph.macs, 1e6)

    def _trials(self, stage: Stage, menu: Menu) -> Callable[[tuple[Option, ...]], Any]:
        """Give the moves their moments. Returns what makes the trials once some options are taken."""
        feed = self.cutter.feed
        first = next(iter(menu.moves.values()))
        layout = to_fastest_layout(first.model, first.example)
        self.cutter.observe(stage, [(menu.moves[move], name) for move, name in menu.places], layout)
        rng, count = generator(self.cutter.seed, Draw.TRIALS, stage.number), len(trial_options(menu))
        positions = rng.permutation(draw_round(feed.labels, trial_size(self.settings.round_size, count), rng))
        if _gives_maps(first.structure.graph) and feed.lengths is None:
            positions = rng.permutation(len(feed))[: min(len(positions), _IMAGES_WITH_MAPS)]
        size = feed.image_size if self.shifts else None
        inputs, labels = feed.batch(
            positions, draw_shifts(len(positions), size, False, rng) if size else None
        )
        sample = in_layout(as_taken(first.model, inputs), layout), labels

        def after(taken: tuple[Option, ...]) -> Trials:
            moves = menu.moves
            if taken:
                model = replay(first.model, menu.cuts(map(menu.options.index, taken)), first.example)
                to_fastest_layout(model, first.example)
                moves = moves_on(model, first.example, [name for name in moves if moves[name].interacts])
            return Trials(moves, sample, ESTIMATORS[self.settings.score], self.settings.rounds)

        return after
