"""Choosing a stage's cut: by the options' losses and costs, or by a rule over the units' own scores."""

import json
import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from infoprune.backends.clock import Clock
from infoprune.forward.resizing import as_taken
from infoprune.moves.move import Effect, Move
from infoprune.moves.plans import replay
from infoprune.runs.reader import checksum
from infoprune.runs.records import Cut, Price, Result, removed_by
from infoprune.search.costs import Costs, counted_costs
from infoprune.search.knapsack import choose_cut
from infoprune.search.landing import Window, land, with_budget
from infoprune.search.options import Menu, Option, open_effects
from infoprune.search.pricing import channel_scores
from infoprune.search.rules import RULES
from infoprune.structure.graph import record_graph

from ..console import say
from ..store.stage import Stage
from ..workers.seeds import Draw, generator
from .climb import REACH, Step
from .control import Control
from .price import Pricing, measured_costs
from .target import Target

_TIMED = Window(1.025, 1.052, 1.08)  # Past a speed-up, so that timing noise does not undo it.
_COUNTED = Window(1 - 1e-9, 1 - 1e-9, 1.01)

Gain = Callable[[list[Cut]], float]


class Offer(NamedTuple):
    menu: Menu
    whole: float  # The model's cost.
    now: float  # How far the model has come, in the target's terms.


@dataclass(frozen=True)
class Selection:
    price: Pricing
    clock: Clock
    target: Target
    units: list[str]  # Of the starting model.

    def __call__(self, stage: Stage, model: nn.Module, scores: np.ndarray, step: Step) -> list[Cut]:
        """Return the cuts that this stage makes, and save them with all that decided them."""
        before = stage.numbered(step.base.stage).plan()
        if stage.manifest().chosen is not None:
            return stage.plan()[len(before) :]
        control = Control(self.clock, stage.folder, step.base)
        gain = partial(self.gain, stage, model, step.start, len(removed_by(before)), control)
        if self.price.settings.select in RULES:
            left = [name for name in self.target.units if name not in removed_by(before)]
            cuts = self._by_rule(stage, scores, left, gain, self._window(step.aim).least)
            files = dict[str, Any]()
        else:
            cuts, files = self._by_losses(stage, model, step, control, gain)
        plan, reach = [*before, *cuts], gain(cuts) if step.must_land else 0
        policy = np.array([name not in removed_by(plan) for name in self.units], dtype=np.uint8)
        timings = stage.manifest().timings | {REACH: reach}
        stage.add(files | {"plan.json": plan, "policy.npy": policy}, chosen=removed_by(cuts), timings=timings)
        return cuts

    def offer(self, stage: Stage, model: nn.Module, start: Result | None, control: Control) -> Offer:
        """List the options with their costs. A counted cost needs the `start`."""
        moves, kind = self.price.moves_on(model), self.target.kind
        effects, move = open_effects(moves, self.price.settings.keep or ()), next(iter(moves.values()))
        if kind == "speedup":
            costs, now = self._timed_costs(stage, control, model, move, effects)
        else:
            costs = counted_costs(move.structure.graph, "macs" if kind == "units" else kind)
            now = 0 if kind == "units" or not start else getattr(start, kind) / max(1, costs.whole)
        return Offer(Menu(moves, effects, costs, every=kind == "units"), costs.whole, now)

    def gain(
        self,
        stage: Stage,
        model: nn.Module,
        start: Result | None,
        removed: int,
        control: Control,
        cuts: list[Cut],
    ) -> float:
        """How far these cuts take a model that has lost so many units, as counted or timed on the whole."""
        kind, clock = self.target.kind, self.clock
        if kind == "units":
            return removed + len(removed_by(cuts))
        cut = partial(replay, model, cuts, clock.example)
        if kind != "speedup":
            smaller = cut()
            return getattr(start, kind) / max(
                1, getattr(record_graph(smaller, as_taken(smaller, clock.example)), kind)
            )
        digest = checksum(json.dumps([asdict(each) for each in cuts], sort_keys=True).encode())[:16]
        return stage.timing(f"{clock.conditions} with {digest}", lambda: control.fastest_form(cut()).speedup)

    def _timed_costs(
        self, stage: Stage, control: Control, model: nn.Module, move: Move, effects: dict[Option, Effect]
    ) -> tuple[Costs, float]:
        return measured_costs(stage, control, model, move, effects)

    def _window(self, aim: float) -> Window:
        return Window(*(aim * each for each in (_TIMED if self.target.kind == "speedup" else _COUNTED)))

    def _by_rule(
        self, stage: Stage, scores: np.ndarray, left: list[str], gain: Gain, least: float
    ) -> list[Cut]:
        """The fewest units that will do."""
        if not left:
            return []
        means = scores[:, [self.units.index(name) for name in left]].mean(0)

        def cuts(count: int) -> list[Cut]:
            rng = generator(self.price.cutter.seed, Draw.POLICY, stage.number)
            return [
                Cut.removing([left[each] for each in RULES[self.price.settings.select](means, count, rng)])
            ]

        return cuts(1 + bisect_left(range(1, len(left)), True, key=lambda count: gain(cuts(count)) >= least))

    def _by_losses(
        self, stage: Stage, model: nn.Module, step: Step, control: Control, gain: Gain
    ) -> tuple[list[Cut], dict[str, Any]]:
        say(f"Stage {stage.number}: pricing the moves")
        (menu, whole, now), base, aim = self.offer(stage, model, step.start, control), step.base, step.aim
        if self.target.kind == "speedup" and base.int8 and base.int8.in_float:
            # Cuts are timed all in int8, but sensitive layers stay in float.
            aim *= max(1, now / base.speedup)
        window = self._window(aim)
        count = {"count": np.array(round(aim) - len(base.removed))} if self.target.kind == "units" else None
        costs = menu.arrays | count if count else with_budget(menu, now / window.aim)
        losses = self.price(stage, menu, partial(choose_cut, costs=costs))
        if step.must_land and not count:
            costs = with_budget(menu, land(menu, losses, lambda rows: gain(menu.cuts(rows)), now, window))
        chosen = choose_cut(losses, costs)
        files = {
            "losses.npy": losses,
            "costs.npz": costs,
            "prices.json": _price_list(menu, losses, chosen, whole),
            "channels.npz": channel_scores(menu, losses),
        }
        return menu.cuts(chosen), files


def _price_list(menu: Menu, losses: np.ndarray, chosen: list[int], whole: float) -> list[Price]:
    prices = []
    for row, (option, rounds) in enumerate(zip(menu.options, losses.T, strict=True)):
        (move, name), share = option.place, menu.saving(option)
        error = float(rounds.std(ddof=1)) / math.sqrt(len(rounds)) if len(rounds) > 1 else None
        levels = option.level, menu.moves[move].full_level(name)
        prices.append(
            Price(move, name, *levels, float(rounds.mean()), share, share * whole, row in chosen, error)
        )
    return prices
