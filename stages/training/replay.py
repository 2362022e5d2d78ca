"""Training on each batch of images several times, so that the teacher has to see it only once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from infoprune.forward.inputs import Inputs, cloned

REPLAYS = 4
_SHORTEST_LAG, _LONGEST_LAG = 2, 8  # A batch that comes again too soon teaches little.


@dataclass
class Replayed:
    """A batch's labels, with room for the teacher's targets."""

    labels: Any
    targets: list[Any] | None = None


@dataclass(frozen=True)
class Replay:
    """Every `times` steps take one new batch, and those that came `lag`, `2 lag`, ... batches before it."""

    times: int
    lag: int

    @classmethod
    def within(cls, times: int, room: int) -> "Replay | None":
        """Up to so many times, where memory has `room` for so many batches."""
        times = min(times, 1 + (room - 1) // _SHORTEST_LAG)
        return cls(times, min(_LONGEST_LAG, (room - 1) // (times - 1))) if times > 1 else None

    @property
    def held(self) -> int:
        """The batches that wait for another turn. So many first steps each take a new one."""
        return (self.times - 1) * self.lag

    def batch_of(self, step: int) -> int:
        newer, turn = divmod(step - self.held, self.times)
        return step if step < self.held else self.held + newer - turn * self.lag

    def __call__(
        self, source: Callable[[range], Iterator[tuple[Inputs, Any]]], passes: int, steps: range
    ) -> Iterator[tuple[Inputs, Replayed]]:
        """Give these steps' passes, where `source` gives so many for each of a range of batches."""
        unread = min(map(self.batch_of, steps[: self.held + self.times]), default=0)
        fresh, kept = source(range(unread, steps.stop)), dict[int, list[tuple[Inputs, Replayed]]]()
        for batch in map(self.batch_of, steps):
            while unread <= batch:
                kept.pop(unread - self.held - 1, None)
                kept[unread] = [(inputs, Replayed(labels)) for inputs, labels in islice(fresh, passes)]
                unread += 1
            # A model may change its input in place.
            yield from ((cloned(inputs), labels) for inputs, labels in kept[batch])
