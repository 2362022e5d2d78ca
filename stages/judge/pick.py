"""Which stage of a curve is the result. Test data has no part in it."""

from dataclasses import dataclass
from functools import partial

from infoprune.runs.reader import RunFiles
from infoprune.runs.records import Result, Run

from .curve import Curve, curve_of
from .evidence import EVIDENCE

SAME_SPEED = 1.05
_SLACK = 1e-9


@dataclass(frozen=True)
class Goal:
    kind: str = "speedup"  # Or "units", "macs" or "params".
    amount: float | None = None  # The units to remove, or the factor by which the cost falls.
    max_drop: float | None = None
    shift: bool = False  # Whether weights that are powers of two are wanted.

    @classmethod
    def of(cls, run: Run) -> "Goal":
        """The one that the run's settings ask for."""
        config = run.config
        goal = partial(cls, max_drop=config["max_drop"], shift=config.get("quantize") == "shift")
        if run.policy or config["remove"] is not None:
            return goal("units", run.policy.count(0) if run.policy else config["remove"])
        for kind in ("macs", "params"):
            if share := config[f"cut_{kind}"]:
                return goal(kind, 1 / (1 - share))
        if config["speedup"] or config["max_drop"] is not None:
            return goal("speedup", config["speedup"])
        return goal("macs", 2)

    def reached(self, stage: Result, start: Result) -> float:
        if self.kind in ("units", "speedup"):
            return len(stage.removed) if self.kind == "units" else stage.speedup
        return getattr(start, self.kind) / max(1, getattr(stage, self.kind))

    def is_met_by(self, stage: Result, start: Result) -> bool:
        return self.amount is not None and self.reached(stage, start) >= self.amount - _SLACK

    def is_level_with(self, stage: Result, other: Result, start: Result) -> bool:
        """Whether it goes as far, but for the clock's noise."""
        shapes = [(each.macs, each.params, each.int8 and each.int8.layers) for each in (stage, other)]
        least = self.reached(other, start) / (SAME_SPEED if self.kind == "speedup" else 1)
        return shapes[0] == shapes[1] or self.reached(stage, start) >= least

    def allows(self, curve: Curve, stage: Result) -> bool:
        if self.max_drop is None:
            return True
        return curve.careful_loss(stage.stage) <= self.max_drop + _SLACK and not stage.failure


def pick(curve: Curve, goal: Goal) -> int:
    """Of the stages within the limit: the best that meets the target, or else the one that goes furthest."""
    start, allowed = curve.stages[0], [each for each in curve.candidates if goal.allows(curve, each)]
    if not allowed:
        return _best(curve, curve.stages) if curve.teacher else 0
    if any(each.int8 for each in allowed):  # It was asked for, and stage 0 is never quantised.
        allowed = [each for each in allowed if each.stage]
    allowed = [each for each in allowed if goal.shift and each.shift] or allowed
    if not (finalists := [each for each in allowed if goal.is_met_by(each, start)]):
        furthest = max(allowed, key=lambda each: goal.reached(each, start))
        finalists = [each for each in allowed if goal.is_level_with(each, furthest, start)]
    return _best(curve, finalists)


def _best(curve: Curve, stages: list[Result]) -> int:
    return min(stages, key=lambda each: (bool(each.failure), curve.losses[each.stage], -each.stage)).stage


def pick_to_store(folder: RunFiles) -> int | None:
    """The pick for the run's own goal, if the last finished stage's manifest does not have it yet."""
    curve = curve_of(folder)
    if not curve.stages or not folder.has(last := curve.stages[-1].stage, EVIDENCE):
        return None
    picked = pick(curve, Goal.of(folder.run()))
    return None if picked == folder.manifest(last).picked else picked
