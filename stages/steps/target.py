"""How much to cut: the target, and each stage's part of it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from infoprune.moves.depth import Depth
from infoprune.saved.records import Result, last_held

from ..console import say
from ..store.stage import Stage
from .stopwatch import Stopwatch

_TIMING_MARGIN = 1.03  # Aim past a speed-up, so that timing noise does not undo it.
_EXTRA_STAGE_SHARE = 0.1  # Of the epochs, for a stage added because the final timing fell short.
_MOST_EXTRA_STAGES = 2
_STRIDE = 1.5  # From one try to the next, where only the accuracy bounds the cut.
_BOLD_STRIDE = 2.0  # After a try that lost nothing.
_FINEST_GAP = 1.12  # Between a try that held and one that did not.


@dataclass(frozen=True)
class Target(ABC):
    kind: str  # "units", "macs", "params" or "speedup".
    amount: float
    stages: int
    stopwatch: Stopwatch

    @property
    def first_cut(self) -> int:
        """The number of the first stage that cuts."""
        return 1

    @abstractmethod
    def ends_with(self, results: list[Result]) -> bool:
        """Whether these finished stages leave nothing more to cut."""

    def cuts_after(self, results: list[Result]) -> bool:
        """Whether the next stage cuts at all. One that does not is there to be quantised."""
        return True

    def least_speedup(self, results: list[Result]) -> float:
        """Below which the stage after these is not worth having, however accurate."""
        return 0

    def epochs(self, total: float, stage: Stage, removed: list[str], earlier: list[Result]) -> float:
        """An equal part of the total; a stage that meets the whole target gets all that is left."""
        left = total - sum(result.epochs for result in earlier[1:])
        if self.is_extra(total, earlier):
            say(f"Stage {stage.number} is extra: the final weights were timed short of the speed-up")
            return total * _EXTRA_STAGE_SHARE
        return left if self._is_final(stage, removed) else total / self.stages

    def stages_after(self, stage: Stage, removed: list[str]) -> int:
        """How many more cuts are foreseen. Negative for an extra stage."""
        later = self.first_cut + self.stages - 1 - stage.number
        return 0 if later > 0 and self.first_cut == 1 and self._is_final(stage, removed) else later

    def is_extra(self, total: float, earlier: list[Result]) -> bool:
        """Whether the stages so far have used up the epochs."""
        return 0 < total < sum(result.epochs for result in earlier[1:]) + 1e-9

    def _is_final(self, stage: Stage, removed: list[str]) -> bool:
        return stage.number >= self.stages


@dataclass(frozen=True)
class UnitTarget(Target):
    """Met by removing whole units. The amount is what goes; for a speed-up, it is the factor."""

    candidates: list[str]  # What may go, in forward order.
    move: Depth  # On the starting model.

    def is_met(self, stage: Stage, cut: Sequence[str], whole: bool = False) -> bool:
        """Whether `cut` meets the whole target, or the part due by the end of `stage`. Parts are equal."""
        share = 1.0 if whole else min(1.0, stage.number / self.stages)
        if self.kind != "speedup" or len(cut) == len(self.candidates):
            return self._takes(cut, share)
        key = f"{self.stopwatch.conditions} without {' '.join(sorted(cut))}"
        speedup = stage.timing(key, lambda: self.stopwatch.speedup(self.move.apply(cut)))
        return 1 - 1 / speedup >= share * (1 - 1 / (self.amount * _TIMING_MARGIN))

    def ends_with(self, results: list[Result]) -> bool:
        """A speed-up counts as timed on a stage's final weights."""
        result = results[-1]
        if self.kind == "speedup" and len(result.removed) < len(self.candidates):
            return not result.held or (result.stage > 0 and result.speedup >= self.amount)
        return not result.held or self._takes(result.removed, 1.0)

    def _is_final(self, stage: Stage, removed: list[str]) -> bool:
        return super()._is_final(stage, removed) or self.is_met(stage, removed, whole=True)

    def _takes(self, cut: Sequence[str], share: float) -> bool:
        if len(cut) == len(self.candidates):
            return True
        taken = len(cut) if self.kind == "units" else getattr(self.move.saving(cut), self.kind)
        return taken >= share * self.amount - 1e-9


@dataclass(frozen=True)
class CostTarget(Target):
    """Met by any mix of moves. The amount is the factor by which the cost falls, and may be infinite."""

    is_guarded: bool = False  # By --max-drop. Each stage is then a try, made on the last one that held.
    starts_uncut: bool = False  # The first stage only quantises, so that there is a file to fall back on.

    @property
    def first_cut(self) -> int:
        return 1 + self.starts_uncut

    def aim(self, results: list[Result]) -> float | None:
        """The factor that the next cut should reach, or None if there is no next one."""
        tries, base = results[1 + self.starts_uncut :], last_held(results)
        done, left = self.reached(base, results[0]), self.stages - len(tries)
        spare = _MOST_EXTRA_STAGES if self.kind == "speedup" and not self.is_guarded else 0
        if left + spare <= 0 or done >= self.amount * (1 - 1e-12):
            return None
        if not self.is_guarded:
            return 1 / (1 - min(1, (len(tries) + 1) / self.stages) * (1 - 1 / self.amount))
        failed = (self.reached(each, results[0]) for each in tries if not each.held)
        if ceiling := min((each for each in failed if each > done), default=None):
            return math.sqrt(done * ceiling) if ceiling > _FINEST_GAP * done else None
        if math.isfinite(self.amount):
            return done * (self.amount / done) ** (1 / left)
        lost_nothing = base in tries and (base.val_steady or 0) >= (results[0].val_steady or 0)
        return done * (_BOLD_STRIDE if lost_nothing else _STRIDE)

    def least_speedup(self, results: list[Result]) -> float:
        """A try keeps half of the gain that it aims for."""
        is_try = self.is_guarded and self.kind == "speedup" and self.cuts_after(results)
        return math.sqrt(last_held(results).speedup * aim) if is_try and (aim := self.aim(results)) else 0

    def reached(self, result: Result, start: Result) -> float:
        if self.kind == "speedup":
            return result.speedup
        return getattr(start, self.kind) / max(1, getattr(result, self.kind))

    def ends_with(self, results: list[Result]) -> bool:
        return self.cuts_after(results) and self.aim(results) is None

    def cuts_after(self, results: list[Result]) -> bool:
        return len(results) > self.starts_uncut

    def epochs(self, total: float, stage: Stage, removed: list[str], earlier: list[Result]) -> float:
        return total / self.stages if self.is_guarded else super().epochs(total, stage, removed, earlier)
