"""What the next stage does. It follows from the saved stages alone, so a resumed run decides alike."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, NamedTuple

from infoprune.runs.records import Cut, Result

from ..console import say
from ..judge.curve import Curve, curve_of
from ..judge.evidence import EVIDENCE
from ..judge.pick import Goal, pick
from ..pacing.budget import Budget
from ..store.stage import History, Stage
from .target import USUAL_CUTS, Target

REACH = "reach"  # Among a stage's timings: how far its cut was found to go, or 0 if that was not checked.
_WEAK_GAIN, _LEAST_GAIN = 1.1, 1.02  # In speed: of a cut that its table misled, and of two that stalled.
# The shares of the budget that it takes to train the pick, to train a stage that missed, and to cut again.
_ENOUGH_TO_TRAIN, _ENOUGH_TO_RETRY, _ENOUGH_TO_CUT = 0.08, 0.25, 0.15


class Step(NamedTuple):
    work: Literal["measure", "cut", "train", "shift"]
    start: Result
    base: Result  # The stage whose plan and weights it starts from.
    budget: Budget
    share: float = 1  # Of the training that is left.
    later: int = 0  # The stages foreseen after it.
    aim: float = 0  # Of a cut, in the target's terms.
    must_land: bool = True  # Whether the cut is confirmed on the whole model before it is made.


@dataclass(frozen=True)
class Climb:
    target: Target
    budget: Budget
    ends_in_shifts: bool

    def __call__(self, stage: Stage) -> Step | None:
        """Decide this stage's step, or return None if the run is complete."""
        history, manifest, folder = stage.history(), stage.manifest(), stage.folder
        if history.own and (history.own[-1].is_last or history.results[-1].shift):
            return None
        curve, goal = stage.workers.on_first(lambda: (curve_of(folder), Goal.of(folder.run())))
        # Powers of two come last, so an earlier budget's have no precedence over the cuts made since.
        unrounded = [each.model_copy(update={"shift": None}) for each in curve.stages]
        start, top = history.results[0], _deepest(history)
        picked = history.results[pick(replace(curve, stages=unrounded), goal)]
        if manifest.chosen is not None and REACH not in manifest.timings:  # An earlier release made this cut.
            stages = self.target.stages or (1 if self.target.is_binding else USUAL_CUTS)
            return replace(self, target=replace(self.target, stages=stages))._cut(history, curve, goal, top)
        if self.target.starts_uncut and stage.number == 1:
            return Step("measure", start, start, self.budget, later=self.target.stages != 0)
        if manifest.chosen is not None or self._goes_on(history, curve, goal, picked, top):
            return self._cut(history, curve, goal, top)
        shift = Step("shift", start, picked, replace(self.budget, held_back=0))
        return self._train_on(history, curve, goal, picked) or (shift if self.ends_in_shifts else None)

    def once_cut(self, stage: Stage, step: Step, cuts: list[Cut]) -> Step:
        """A cut that already meets the target gets all the training, and an empty one none."""
        if not cuts:
            return step._replace(work="measure")
        is_met = self.target.is_binding and stage.manifest().timings.get(REACH, 0) >= self.target.amount
        return step._replace(share=1, later=0) if is_met else step

    def _goes_on(self, history: History, curve: Curve, goal: Goal, picked: Result, top: Result) -> bool:
        target, start, made = self.target, history.results[0], len(history.cuts)
        limit = target.max_drop
        has_fallen = limit is not None and _shape(top) != _shape(start) and curve.is_past(top.stage, limit)
        is_met = any(goal.is_met_by(each, start) for each in history.results)
        if target.stages == 0 or (is_met and not has_fallen):
            return False
        if has_fallen or self._is_exhausted(history, top):
            if history.cuts and history.cuts[-1] == history.results[-1]:
                cause = "Quality has clearly fallen" if has_fallen else "No cut gains more"
                missed = ", so the target is out of reach" * math.isfinite(target.amount)
                best = f"The best so far is stage {picked.stage}, at {picked.speedup:.2f}×."
                say(f"{cause} at {top.speedup:.2f}×{missed}. {best}")
            return False
        if target.is_binding or not history.trained:
            return target.is_binding or made < (target.stages or math.inf)
        if target.stages:
            return made == len(history.trained) < target.stages
        # Training a stage that already holds gains no speed, so then another cut is worth its overhead.
        is_worth_it = _shape(picked) == _shape(top) or self.budget.cuts_within_reach(history) >= 1
        return is_worth_it and self.budget.left(history, cuts=1) >= _ENOUGH_TO_CUT

    def _is_exhausted(self, history: History, top: Result) -> bool:
        """Whether nothing is left to cut, or cutting no longer gains speed."""
        if self.target.only_units and len(history.results) > 1 and set(top.removed) >= set(self.target.units):
            return True
        steps = _ascent(history)
        if any(_shape(before) == _shape(after) for before, after in pairwise(steps)):
            return True
        is_timed = self.target.kind == "speedup" and len(steps) > 2
        return is_timed and steps[-1].speedup < _LEAST_GAIN * steps[-3].speedup

    def _cut(self, history: History, curve: Curve, goal: Goal, base: Result) -> Step:
        target, start, made = self.target, history.results[0], len(history.cuts)
        reached = goal.reached(base, start)
        cuts = target.cuts_to_come(reached, made)
        if target.stages:
            return Step("cut", start, base, self.budget, 1 / cuts, cuts - 1, target.aim(reached, made, cuts))
        cuts = max(1, math.floor(min(cuts, self.budget.cuts_within_reach(history))))
        has_room = made > 0 and curve.losses[base.stage] <= (target.max_drop or 0) / 2
        aim, ascent = target.aim(reached, made, cuts, has_room), _ascent(history)
        if target.is_binding:  # The cut that meets it trains twice as long as all before it.
            later, parts = cuts - 1, cuts - 1 + 2 * (made + cuts - 1) if cuts > 1 else 1
        else:  # The pick trains as long as the whole climb.
            later, parts = cuts, cuts + (made + cuts)
        was_misled = len(ascent) > 1 and ascent[-1].speedup < _WEAK_GAIN * ascent[-2].speedup
        must_land = target.kind != "speedup" or aim >= target.amount or was_misled
        return Step("cut", start, base, self.budget, 1 / parts, later, aim, must_land)

    def _train_on(self, history: History, curve: Curve, goal: Goal, picked: Result) -> Step | None:
        """The pick gets what is left, after the nearest miss has had its chance."""
        start, left, stages = history.results[0], self.budget.left(history), self.target.stages
        if left < _ENOUGH_TO_TRAIN or len(history.trained) >= (stages or math.inf):
            return None
        if curve.teacher and not goal.allows(curve, picked):
            return Step("train", start, picked, self.budget)
        latest = {_shape(each): each for each in history.results if _shape(each) < _shape(picked)}
        miss = None if goal.is_met_by(picked, start) or not latest else latest[max(latest)]
        if miss and goal.max_drop is not None and not stages and left >= _ENOUGH_TO_RETRY:
            has_had_it = miss in history.trained and miss not in history.cuts
            if not has_had_it and not curve.is_past(miss.stage, 2 * goal.max_drop):
                return Step("train", start, miss, self.budget, 0.5, 1)
        base = miss if _shape(picked) == _shape(start) else picked  # Training cannot better an uncut model.
        return Step("train", start, base, self.budget) if base else None


def _shape(stage: Result) -> tuple[int, int]:
    return stage.macs, stage.params


def _deepest(history: History, before: int | None = None) -> Result:
    """The stage that the next cut builds on. A try that an earlier release gave up stays behind."""
    results = [
        result
        for result, manifest in zip(history.results[:before], history.manifests, strict=False)
        if result.held or EVIDENCE in manifest.files
    ]
    return min(reversed(results), key=_shape)


def _ascent(history: History) -> list[Result]:
    """This budget's cuts, after the stage that the first built on."""
    return [_deepest(history, history.cuts[0].stage), *history.cuts] if history.cuts else []
