"""Choosing a stage's mix of moves: cost and price each option, and confirm the best set as a whole."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cache, partial

import numpy as np
import torch
from torch import nn

from infoprune.forward.copying import copied
from infoprune.forward.frozen import to_fastest_layout
from infoprune.forward.inputs import in_layout
from infoprune.forward.resizing import as_taken
from infoprune.moves.base import Effect, Move
from infoprune.moves.plans import replay
from infoprune.saved.files import checksum
from infoprune.saved.records import Cut, Price, Result, last_held, removed_by
from infoprune.search import ESTIMATORS
from infoprune.search.knapsack import Knapsack
from infoprune.search.landing import land
from infoprune.search.options import (
    Costs,
    Menu,
    Option,
    counted_costs,
    moves_on,
    open_effects,
    shapes_in,
    timed_costs,
)
from infoprune.search.pricing import Trials, channel_scores, prices, trial_options
from infoprune.structure.graph import record_graph

from ..config.forms import is_protected
from ..config.settings import PruningSettings
from ..console import progress, say
from ..data.rounds import draw_round
from ..store.stage import Stage
from ..workers.process import return_freed_memory
from ..workers.seeds import Draw, generator
from .cutting import Cutter
from .selection import policy_of
from .target import CostTarget

_TIMED_WINDOW = (1.025, 1.08)  # Past a speed-up, so that timing noise does not undo it.
_COUNTED_WINDOW = (1.0, 1.01)
_TRIALS_AT_FULL_SIZE = 40  # With more, each gets fewer images, so that the time grows with the model's size.
_FEWEST_IMAGES = 32
_TRIALS_PER_SAVE = 8


def trial_size(round_size: int, trials: int) -> int:
    return min(round_size, max(_FEWEST_IMAGES, round_size * _TRIALS_AT_FULL_SIZE // max(1, trials)))


@dataclass(frozen=True)
class Search:
    settings: PruningSettings
    seed: int
    cutter: Cutter
    units: list[str]  # Of the starting model.
    target: CostTarget

    def __call__(
        self, stage: Stage, model: nn.Module, _scores: np.ndarray, earlier: list[Result]
    ) -> list[Cut]:
        """The cuts that this stage makes."""
        base = last_held(earlier)
        before = stage.plan_of(base)
        if "plan.json" in stage.manifest().files:
            return stage.plan()[len(before) :]
        say(f"Stage {stage.number}: pricing the moves")
        menu, losses, whole, now = self._priced(stage, model, earlier[0], is_uncut=not before)
        aim = self.target.aim(earlier)
        assert aim
        if self.target.kind == "speedup" and base.int8 and base.int8.in_float:
            aim *= max(1, now / base.speedup)  # Cuts are timed all in int8, but frail layers stay frail.
        low, high = _TIMED_WINDOW if self.target.kind == "speedup" else _COUNTED_WINDOW
        gain = partial(self._gain, stage, model, earlier[0])
        chosen = land(
            menu, Knapsack(menu, losses), lambda each: gain(menu.cuts(each)), now, (low * aim, high * aim)
        )
        cuts = menu.cuts(chosen)
        files = {
            "plan.json": [*before, *cuts],
            "prices.json": _price_list(menu, losses, chosen, whole),
            "channels.npz": channel_scores(menu, losses),
        }
        stage.add(
            files | {"policy.npy": policy_of(self.units, removed_by([*before, *cuts]))},
            chosen=removed_by(cuts),
        )
        return cuts

    def preview(
        self, stage: Stage, model: nn.Module, aims: list[float]
    ) -> list[tuple[list[Cut], float, float]]:
        """For each speed-up that the moves come near: the cuts, as timed once, and their price."""
        forget = partial(
            stage.workers.on_first, partial(stage.folder.drop_progress, stage.number, "selection")
        )
        forget()
        menu, losses, _, now = self._priced(stage, model, None, is_uncut=True)
        forget()
        found, knapsack = {}, Knapsack(menu, losses)
        for aim in (aim for aim in aims if aim > now):
            if (chosen := tuple(knapsack.cheapest(now / aim))) and chosen not in found:
                cuts = menu.cuts(chosen)
                found[chosen] = (
                    cuts,
                    self._gain(stage, model, None, cuts),
                    sum(losses[each] for each in chosen),
                )
        return list(found.values())

    def _priced(
        self, stage: Stage, model: nn.Module, start: Result | None, is_uncut: bool
    ) -> tuple[Menu, dict[Option, float], float, float]:
        """The options and their losses, and then as `_costs`. A counted cost needs `start`."""
        trial_model, example = copied(model).eval(), as_taken(model, self.cutter.feed.example())
        layout = to_fastest_layout(trial_model, example)
        moves = moves_on(trial_model, example, self.settings.shrink)
        effects = open_effects(moves, partial(is_protected, patterns=self.settings.keep or ()))
        costs, whole, now = self._costs(stage, model, next(iter(moves.values())), effects, start, is_uncut)
        menu = Menu(moves, effects, costs)
        return menu, self._losses(stage, menu, layout) if menu.places else {}, whole, now

    def _costs(
        self,
        stage: Stage,
        model: nn.Module,
        move: Move,
        effects: dict[Option, Effect],
        start: Result | None,
        is_uncut: bool,
    ) -> tuple[Costs, float, float]:
        """Also the model's whole cost, and the factor by which that is below the starting model's."""
        kind, stopwatch, graph = self.target.kind, self.target.stopwatch, move.structure.graph
        if kind != "speedup":
            return (
                counted_costs(graph, kind),
                getattr(graph, kind),
                getattr(start, kind) / max(1, getattr(graph, kind)),
            )
        shapes = shapes_in(move.layers, effects)

        keys = [f"{stopwatch.conditions}: {each}" for each in ("ms", "speed-up", *shapes)]
        # A plan, or an earlier try, may have timed the uncut model's layers.
        earlier = [
            replace(stage, number=number).manifest().timings for number in range(stage.number * is_uncut)
        ]
        known = next((each for each in earlier if each.keys() >= set(keys)), None)

        def measure() -> list[float]:
            if known:
                return [known[key] for key in keys]
            timings = stopwatch.timings(model)
            best = max(timings, key=lambda timing: timing.speedup)
            table = stopwatch.clock.time_layers(
                shapes, self.cutter.feed.device, graph.params, best is not timings[0]
            )
            return [best.ms[-1], best.speedup, *table]

        whole, now, *table = stage.timings(keys, measure)
        return timed_costs(graph, move.layers, dict(zip(shapes, table, strict=True)), whole), whole, now

    def _losses(self, stage: Stage, menu: Menu, layout: torch.memory_format) -> dict[Option, float]:
        feed, workers = self.cutter.feed, stage.workers
        self.cutter.observe(stage, [(menu.moves[place.move], place.name) for place in menu.places], layout)
        options, chance = trial_options(menu), generator(self.seed, Draw.GREEDY, stage.number)
        size = trial_size(self.settings.round_size, len(options))
        images, labels = feed.batch(chance.permutation(draw_round(feed.labels, size, chance)))
        images = in_layout(as_taken(next(iter(menu.moves.values())).model, images), layout)
        trials = Trials(menu.moves, (images, labels), ESTIMATORS[self.settings.score])
        options.sort(key=cache(trials.position))

        checkpoints = stage.checkpoints("selection")
        saved = checkpoints.latest()
        rows = saved["rows"].numpy() if saved else np.zeros((0, 2))
        with progress(f"Stage {stage.number}: pricing", len(options), "trial", len(rows)) as bar:
            while len(rows) < len(options):
                return_freed_memory()
                some = options[len(rows) :][: _TRIALS_PER_SAVE * workers.count]
                rows = np.concatenate([rows, workers.share(some, trials, 2)])
                checkpoints.save(len(rows), {"rows": torch.from_numpy(rows)})
                bar.update(len(some))
                stage.is_at("search", 0.4 + 0.4 * len(rows) / len(options))
        return prices(menu, options, rows)

    def _gain(self, stage: Stage, model: nn.Module, start: Result | None, cuts: list[Cut]) -> float:
        kind, stopwatch, example = self.target.kind, self.target.stopwatch, self.cutter.feed.example()
        if kind != "speedup":
            cut = replay(model, cuts, example)
            return getattr(start, kind) / max(1, getattr(record_graph(cut, as_taken(cut, example)), kind))
        digest = checksum(json.dumps([asdict(cut) for cut in cuts]).encode())[:16]
        return stage.timing(
            f"{stopwatch.conditions} with {digest}", lambda: stopwatch.speedup(replay(model, cuts, example))
        )


def _price_list(menu: Menu, losses: dict[Option, float], chosen: list[Option], whole: float) -> list[Price]:
    rows = []
    for option in menu.factors:
        (move, name), share = option.place, menu.saving(option)
        levels = option.level, menu.moves[move].full_level(name)
        rows.append(Price(move, name, *levels, losses[option], share, share * whole, option in chosen))
    return rows
