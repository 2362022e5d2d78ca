"""Training until validation stops improving: the peak rate is held until then, and then falls."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

_LONGEST = 5  # In times the usual length.
_WITH_FALL = 1.5  # The rate falls for at least half as long as all that came before.
_PATIENT_EPOCHS, _PATIENT_STEPS, _PATIENT_SHARE = 2, 50, 1 / 3


@dataclass(frozen=True)
class Plateau:
    usual: int  # The fewest steps, if time allows.
    per_epoch: int

    @property
    def most(self) -> int:
        return _LONGEST * self.usual

    def is_reached(self, step: int, metrics: Mapping[int, float], room: int) -> bool:
        """Whether the rate must fall now. `metrics` are by step, and `room` is the last step that fits."""
        patience = max(_PATIENT_EPOCHS * self.per_epoch, _PATIENT_STEPS, _PATIENT_SHARE * self.usual)
        has_stalled = bool(metrics) and max(metrics) - max(metrics, key=metrics.__getitem__) >= patience
        return has_stalled or _WITH_FALL * step >= room

    def last_step(self, reached_at: int | None) -> int:
        return max(self.usual, math.ceil(_WITH_FALL * (reached_at or 0)))
