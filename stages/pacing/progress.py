"""How far a run has come: its clock, and one bar with the time left."""

import time
from dataclasses import dataclass, field
from typing import Any

from ..console import progress


@dataclass
class Overall:
    """With neither `seconds` nor `epochs` it shows nothing."""

    began: float = field(default_factory=lambda: time.monotonic())  # As if the run had never stopped.
    seconds: float = 0  # The budget, if it is a time.
    epochs: float = 0  # Or else those of all stages,
    epochs_done: float = 0  # and of the finished ones.
    bar: Any = None
    first: tuple[float, float] | None = None  # When this process began to train, and how far that was.

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def set_elapsed(self, seconds: float) -> None:
        self.began = time.monotonic() - seconds

    def show(self, epochs: float | None) -> None:
        """`epochs` are those of the stage at work, while it trains."""
        if self.seconds:
            done, left = self.elapsed / self.seconds, self.seconds - self.elapsed
        elif self.epochs and epochs is not None:
            done = (self.epochs_done + epochs) / self.epochs
            self.first = self.first or (time.monotonic(), done)
            gained = done - self.first[1]
            left = (time.monotonic() - self.first[0]) * (1 - done) / gained if gained > 0.02 else 0
        else:
            return
        if self.bar is None:
            self.bar = progress(
                "Overall", 1, "run", form="{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
            )
        if left > 0:
            self.bar.set_postfix_str(f"about {in_words(left)} left", refresh=False)
        self.bar.update(max(0, min(1, done) - self.bar.n))

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def in_words(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
