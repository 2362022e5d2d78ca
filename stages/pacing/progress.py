"""One bar for the whole run, with the time left."""

import time
from dataclasses import dataclass, field
from typing import Any, Literal

from ..console import progress

Phase = Literal["scoring", "pricing", "training", "measuring"]
Shares = dict[tuple[int, Phase], float]  # By stage and phase, in order, on any scale.


@dataclass
class Overall:
    """Without shares it shows nothing."""

    shares: Shares = field(default_factory=dict)
    ends_at: float = 0  # On `time.monotonic`, under a budget. Until then it tells the time left.
    bar: Any = None
    first: tuple[float, float] | None = None  # When this process took up the work, and how far that was.

    def at(self, stage: int, phase: Phase, fraction: float = 0, is_resumed: bool = False) -> None:
        """A stage that was not foreseen leaves the bar as it is. Work from a checkpoint took no time."""
        if (stage, phase) not in self.shares:
            return
        values, index = list(self.shares.values()), list(self.shares).index((stage, phase))
        done = (sum(values[:index]) + fraction * values[index]) / sum(values)
        if self.first is None or is_resumed:
            self.first = time.monotonic(), done
        if self.bar is None:
            self.bar = progress(
                "Overall", 1, "run", form="{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
            )
        left = self.ends_at - time.monotonic()
        if left <= 0 and (gained := done - self.first[1]) > 0.02:
            left = (time.monotonic() - self.first[0]) * (1 - done) / gained
        if left > 0:
            self.bar.set_postfix_str(f"about {in_words(left)} left", refresh=False)
        self.bar.update(max(0, done - self.bar.n))

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def in_words(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
