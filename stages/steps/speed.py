"""Timing a stage's final weights, and with int8 making the file that it serves."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from infoprune.backends.clock import Clock, Served
from infoprune.backends.timing import Timing
from infoprune.runs.reader import checksum
from infoprune.runs.records import Result

from ..console import say
from ..data.feed import Feed
from ..store.stage import Stage
from .quantise import Int8File, Quantisation, SpeedLimits
from .target import Target

TIMING_SECONDS = 0.5  # Four times that if a target rests on it.
_NEAR_MISS = 1.1  # It is timed anew, for longer, since it would cost another cut.
_LEAST_INT8_GAIN = 1.02


class Timed(NamedTuple):
    timing: Timing
    content: bytes | None = None  # The file to serve.
    int8: Int8File | None = None
    float_speedup: float = 0


@dataclass(frozen=True)
class Speed:
    clock: Clock
    target: Target
    quantise: Quantisation | None

    def __call__(self, stage: Stage, model: nn.Module, val: Feed, earlier: list[Result]) -> Timed:
        """The file stays in float where int8 is no faster."""
        clock, on_first = self.clock, stage.workers.on_first
        if not earlier:
            return Timed(on_first(lambda: clock.time_served([clock.start], TIMING_SECONDS)))
        if not self.quantise:
            return Timed(on_first(lambda: self._timing(clock.serve(model))))
        inputs = clock.batch_like(val.example())

        def speedup_of(content: bytes) -> float:
            key = f"{clock.conditions} as {checksum(content)[:16]}"
            return stage.timing(key, lambda: self._timing(Served(content, inputs)).speedup)

        aim = self.target.amount if self.target.kind == "speedup" and math.isfinite(self.target.amount) else 0
        content, file = self.quantise(
            stage, model, val, SpeedLimits(speedup_of, aim, self.target.least_speedup(earlier))
        )
        before, after = on_first(
            lambda: [self._timing(Served(each, inputs)) for each in (content, file.content)]
        )
        if not file.layers or after.speedup < _LEAST_INT8_GAIN * before.speedup:
            say(f"Stage {stage.number}: int8 is no faster here, so float is kept")
            return Timed(before, content)
        return Timed(after, file.content, file, before.speedup)

    def _timing(self, served: Served) -> Timing:
        if self.target.kind != "speedup":
            return self.clock.against_start(served, TIMING_SECONDS)
        timing = self.clock.against_start(served, 4 * TIMING_SECONDS)
        if timing.speedup < self.target.amount < _NEAR_MISS * timing.speedup:
            return self.clock.against_start(served, 20 * TIMING_SECONDS)
        return timing
