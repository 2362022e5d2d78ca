"""How much to cut: the target, and the next cut's part of it."""

import math
from dataclasses import dataclass

STRIDE = 1.3  # From one stage to the next.
_LONGEST_STRIDE = STRIDE**2  # Where quality bounds the cut, however few stages the budget has room for.
USUAL_CUTS = 5  # Of a climb whose end is not known.


@dataclass(frozen=True)
class Target:
    kind: str  # "units", "macs", "params" or "speedup".
    amount: float  # The units to remove; or the factor by which the cost falls, which may be infinite.
    stages: int | None  # The number of cuts, if that is fixed.
    units: list[str]  # Those that may go.
    only_units: bool = True  # Whether nothing else may.
    max_drop: float | None = None
    starts_uncut: bool = False  # The first stage only quantises, so that there is a file to fall back on.

    @property
    def is_binding(self) -> bool:
        """Whether it is to be reached whatever becomes of the quality."""
        return self.max_drop is None

    def cuts_to_come(self, reached: float, made: int) -> int:
        """How many cuts it should take from here, after so many."""
        if self.stages is None and self.kind != "units" and math.isfinite(self.amount):
            return max(1, round(math.log(self.amount / reached, STRIDE)))
        cuts = (self.stages or USUAL_CUTS) - made
        return max(1, min(cuts, round(self.amount - reached)) if self.kind == "units" else cuts)

    def aim(self, reached: float, made: int, cuts: int, has_room: bool = True) -> float:
        """What the first of so many more cuts should reach. Quality `has_room` far from its limit."""
        if self.kind == "units":
            return reached + math.ceil((self.amount - reached) / cuts)
        if math.isinf(self.amount) and not has_room:
            return reached * STRIDE  # A longer one may pass over every stage that would hold.
        if math.isinf(self.amount):
            return reached * min(max(STRIDE ** (USUAL_CUTS / (made + cuts)), STRIDE), _LONGEST_STRIDE)
        if cuts == 1:
            aim = self.amount
        elif self.stages and self.is_binding:  # Equal parts of the cost.
            aim = 1 / (1 / reached - (1 / reached - 1 / self.amount) / cuts)
        else:
            aim = reached * (self.amount / reached) ** (1 / cuts)
        return aim if self.is_binding or self.stages else min(aim, reached * _LONGEST_STRIDE)
