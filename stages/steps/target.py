"""How much to cut: the target, and each stage's part of it."""

import math
from dataclasses import dataclass

from infoprune.runs.records import Result, last_held

_EXTRA_STAGE_SHARE = 0.1  # Of the epochs, for a stage added because the final timing fell short.
_MOST_EXTRA_STAGES = 2
_STRIDE = 1.5  # From one try to the next, where only the accuracy bounds the cut.
_BOLD_STRIDE = 2.0  # After a try that lost nothing.
_FINEST_GAP = 1.12  # Between a try that held and one that did not.


@dataclass(frozen=True)
class Target:
    kind: str  # "units", "macs", "params" or "speedup".
    amount: float  # The units to remove; or the factor by which the cost falls, which may be infinite.
    stages: int
    units: list[str]  # Those that may go.
    only_units: bool = True  # Whether nothing else may.
    is_guarded: bool = False  # By --max-drop. Each stage is then a try, made on the last one that held.
    starts_uncut: bool = False  # The first stage only quantises, so that there is a file to fall back on.

    @property
    def first_cut(self) -> int:
        """The number of the first stage that cuts."""
        return 1 + self.starts_uncut

    def reached(self, result: Result, start: Result) -> float:
        if self.kind in ("units", "speedup"):
            return len(result.removed) if self.kind == "units" else result.speedup
        return getattr(start, self.kind) / max(1, getattr(result, self.kind))

    def aim(self, results: list[Result]) -> float | None:
        """What the next cut should reach, or None if there is no next one."""
        tries, base = results[self.first_cut :], last_held(results)
        done, left = self.reached(base, results[0]), self.stages - len(tries)
        spare = _MOST_EXTRA_STAGES if self.kind == "speedup" and not self.is_guarded else 0
        if left + spare <= 0 or done >= self.amount * (1 - 1e-12) or self._is_exhausted(results):
            return None
        failed = (self.reached(each, results[0]) for each in tries if not each.held)
        ceiling = min((each for each in failed if each > done), default=None)
        if self.kind == "units":
            step = (ceiling - done) // 2 if ceiling else math.ceil((self.amount - done) / left)
            return done + step if step else None
        if ceiling:
            return math.sqrt(done * ceiling) if ceiling > _FINEST_GAP * done else None
        if not self.is_guarded:
            return 1 / (1 / done - (1 / done - 1 / self.amount) / max(1, left))
        if math.isfinite(self.amount):
            return done * (self.amount / done) ** (1 / left)
        return done * (_BOLD_STRIDE if base in tries and base.drop_from(results[0]) <= 0 else _STRIDE)

    def cuts_after(self, results: list[Result]) -> bool:
        """Whether the next stage cuts at all. One that does not is there to be quantised."""
        return len(results) > self.starts_uncut

    def ends_with(self, results: list[Result]) -> bool:
        return self.cuts_after(results) and self.aim(results) is None

    def least_speedup(self, results: list[Result]) -> float:
        """Below which the next stage is not worth having: a try keeps half of the gain that it aims for."""
        is_try = self.is_guarded and self.kind == "speedup" and self.cuts_after(results)
        return math.sqrt(last_held(results).speedup * aim) if is_try and (aim := self.aim(results)) else 0

    def stages_after(self, number: int, reach: float) -> int:
        """How many cuts are foreseen after this stage's, which has that reach. Negative if it is extra."""
        later = self.first_cut + self.stages - 1 - number
        return min(later, 0) if reach >= self.amount and not self.is_guarded else later

    def epochs(self, total: float, later: int, earlier: list[Result]) -> float:
        """An equal part of the total; the stage that meets the whole target gets all that is left."""
        left = total - sum(result.epochs for result in earlier[1:])
        if self.is_guarded or (later > 0 and left > 1e-9):
            return total / self.stages
        return left if left > 1e-9 else total * _EXTRA_STAGE_SHARE

    def _is_exhausted(self, results: list[Result]) -> bool:
        """Whether no unit is left, or the last try only found again what an earlier stage did."""
        *before, last = [(each.macs, each.params) for each in results]
        is_repeat = last in before and (not results[-1].held or math.isinf(self.amount))
        is_bare = self.only_units and len(last_held(results).removed) >= len(self.units)
        return len(results) > self.first_cut and (is_repeat or is_bare)
