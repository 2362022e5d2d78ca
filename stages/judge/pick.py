"""Which stage of a curve is the result. Test data has no part in it."""

from dataclasses import dataclass

from infoprune.runs.reader import RunFiles
from infoprune.runs.records import Result, Run

from .curve import Curve, curve_of
from .evidence import EVIDENCE

_SAME_SPEED = 1.05
_SLACK = 1e-9


@dataclass(frozen=True)
class Goal:
    kind: str = "speedup"  # Or "units", "macs" or "params".
    amount: float | None = None  # The units to remove, or the factor by which the cost falls.
    max_drop: float | None = None

    @classmethod
    def of(cls, run: Run) -> "Goal":
        """The one that the run's settings ask for."""
        config, max_drop = run.config, run.config["max_drop"]
        if run.policy or config["remove"] is not None:
            return cls("units", run.policy.count(0) if run.policy else config["remove"], max_drop)
        for kind in ("macs", "params"):
            if share := config[f"cut_{kind}"]:
                return cls(kind, 1 / (1 - share), max_drop)
        if config["speedup"] or max_drop is not None:
            return cls("speedup", config["speedup"], max_drop)
        return cls("macs", 2)

    def reached(self, stage: Result, start: Result) -> float:
        if self.kind in ("units", "speedup"):
            return len(stage.removed) if self.kind == "units" else stage.speedup
        return getattr(start, self.kind) / max(1, getattr(stage, self.kind))

    def is_met_by(self, stage: Result, start: Result) -> bool:
        return self.amount is not None and self.reached(stage, start) >= self.amount - _SLACK

    def allows(self, stage: Result, loss: float) -> bool:
        return self.max_drop is None or (loss <= self.max_drop + _SLACK and not stage.failure)


def pick(curve: Curve, goal: Goal) -> int:
    """Of the stages within the limit: the best that meets the target, or else the one that goes furthest."""
    start, *later = curve.stages
    allowed = [each for each in later if goal.allows(each, curve.losses[each.stage])]
    if not allowed:
        return 0
    allowed = [each for each in allowed if each.shift] or allowed
    if not (finalists := [each for each in allowed if goal.is_met_by(each, start)]):
        furthest = max(allowed, key=lambda each: goal.reached(each, start))
        least = goal.reached(furthest, start) / (_SAME_SPEED if goal.kind == "speedup" else 1)
        finalists = [
            each for each in allowed if goal.reached(each, start) >= least or _is_twin(each, furthest)
        ]
    return min(finalists, key=lambda each: (bool(each.failure), curve.losses[each.stage], -each.stage)).stage


def _is_twin(stage: Result, other: Result) -> bool:
    """Only the clock's noise tells their speeds apart."""
    shapes = [(each.macs, each.params, each.int8 and each.int8.layers) for each in (stage, other)]
    return shapes[0] == shapes[1]


def pick_to_store(folder: RunFiles) -> int | None:
    """The pick for the run's own goal, if the last finished stage's manifest does not have it yet."""
    curve = curve_of(folder)
    if not curve.stages or not folder.has(last := curve.stages[-1].stage, EVIDENCE):
        return None
    picked = pick(curve, Goal.of(folder.run()))
    return None if picked == folder.manifest(last).picked else picked
