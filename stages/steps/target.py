"""How much to cut: the target, and each stage's part of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from infoprune.moves.depth import Depth
from infoprune.runtimes.timing import Clock
from infoprune.saved.records import Result

from ..store.stage import Stage

_TIMING_MARGIN = 1.03  # Aim past a speed-up, so that timing noise does not undo it.
_DECISION_SECONDS = 1.0  # Spent timing each cut that a speed-up target considers.


@dataclass(frozen=True)
class Target:
    kind: str  # "units", "macs", "params" or "speedup".
    amount: float  # To take away; for a speed-up, the factor.
    stages: int
    candidates: list[str]  # What may go, in forward order.
    move: Depth  # On the starting model.
    clock: Clock

    def is_met(self, stage: Stage, cut: Sequence[str], whole: bool = False) -> bool:
        """Whether `cut` meets the whole target, or the part due by the end of `stage`. Parts are equal."""
        share = 1.0 if whole else min(1.0, stage.number / self.stages)
        if self.kind != "speedup" or len(cut) == len(self.candidates):
            return self._takes(cut, share)
        key = f"batch {self.clock.batch} without {' '.join(sorted(cut))}"
        speedup = stage.timing(key, lambda: self.speedup(cut))
        return 1 - 1 / speedup >= share * (1 - 1 / (self.amount * _TIMING_MARGIN))

    def ends_with(self, result: Result) -> bool:
        """Whether a finished stage is the last. A speed-up counts as timed on its final weights."""
        if self.kind == "speedup" and len(result.removed) < len(self.candidates):
            return not result.held or (result.stage > 0 and result.speedup >= self.amount)
        return not result.held or self._takes(result.removed, 1.0)

    def speedup(self, cut: Sequence[str]) -> float:
        models = [self.move.model, self.move.apply(cut)]
        return self.clock.time(models, self.move.example, _DECISION_SECONDS).speedup

    def _takes(self, cut: Sequence[str], share: float) -> bool:
        if len(cut) == len(self.candidates):
            return True
        taken = len(cut) if self.kind == "units" else getattr(self.move.saving(cut), self.kind)
        return taken >= share * self.amount - 1e-9
