"""A training that ends at a time, whatever the machine's speed."""

import math
from dataclasses import dataclass
from typing import NamedTuple

FEWEST_STEPS = 20  # For a training to be worth its set-up.
_FIRST_LEG = 2
_LEGS_AHEAD = 8  # A leg is at most this fraction of what is left, so the machine may slow so many times.


class Leg(NamedTuple):
    """The steps between two looks at the clock."""

    start: int
    began: float
    end: int
    last: int  # The step at which the training would end.


@dataclass(frozen=True)
class Deadline:
    at: float  # On the run's clock.
    may_stretch: bool = True  # To more steps than were planned.

    def next_leg(self, before: Leg | None, step: int, now: float, planned: int) -> Leg:
        """Spread what is left of the schedule over as many steps as fit at the last leg's speed."""
        left = planned - step
        if before:
            fitting = math.floor((self.at - now) * (step - before.start) / max(now - before.began, 1e-9))
            fitting = max(fitting, FEWEST_STEPS - step, 1)
            left = fitting if self.may_stretch else min(left, fitting)
        return Leg(step, now, step + min(max(step, _FIRST_LEG), math.ceil(left / _LEGS_AHEAD)), step + left)
