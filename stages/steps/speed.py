"""Timing a stage's final weights, and with int8 making the file that it serves."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from infoprune.backends.clock import Clock, Served
from infoprune.backends.timing import Timing
from infoprune.runs.reader import checksum
from infoprune.runs.records import Result

from ..console import say
from ..data.feed import Feed
from ..store.stage import Stage
from .climb import Step
from .quantise import Int8File, Quantisation, SpeedLimits
from .target import Target

TIMING_SECONDS = 0.5  # Twice that where speed is what the run seeks.
_NEAR = 1.1  # So near a miss is timed anew, for longer, since it would cost another cut.
_LEAST_INT8_GAIN = 1.02


class Timed(NamedTuple):
    timing: Timing
    content: Any = None  # The file to serve.
    int8: Int8File | None = None
    float_speedup: float = 0


@dataclass(frozen=True)
class Speed:
    clock: Clock
    target: Target
    quantise: Quantisation | None

    def __call__(self, stage: Stage, model: nn.Module, val: Feed, step: Step | None) -> Timed:
        """With no `step`, it is stage 0."""
        clock, on_first = self.clock, stage.workers.on_first
        if not step:
            rivals = [clock.reference] if clock.teacher and stage.workers.is_first else []
            return Timed(on_first(lambda: clock.time_served([*rivals, clock.start], TIMING_SECONDS)))
        if self.quantise:
            return self._in_int8(self.quantise, stage, model, val, step)
        if step.work == "train":
            return Timed(timing_of(step.base))
        return Timed(on_first(lambda: self._timing(clock.serve(model))))

    def forward(self, stage: Stage, model: nn.Module, content: Any) -> Any:
        """A quantised file of this model, in the form that its task evaluates."""
        assert self.quantise
        return self.quantise.forward(content)

    def _in_int8(
        self, quantise: Quantisation, stage: Stage, model: nn.Module, val: Feed, step: Step
    ) -> Timed:
        """The file stays in float where int8 is no faster."""
        clock, target, base = self.clock, self.target, step.base
        inputs = clock.batch_like(val.example())

        def speedup_of(content: bytes) -> float:
            key = f"{clock.conditions} as {checksum(content)[:16]}"
            return stage.timing(key, lambda: self._timing(Served(content, inputs)).speedup)

        wanted = target.amount if target.kind == "speedup" and math.isfinite(target.amount) else 0
        # A stage on the way keeps half of the gain that it aims for, or it would be for nothing.
        is_on_the_way = target.kind == "speedup" and (step.later or not target.is_binding)
        least = math.sqrt(base.speedup * step.aim) if is_on_the_way else 0
        least = base.speedup / _NEAR if step.work == "train" else least
        content, file = quantise(stage, model, val, SpeedLimits(speedup_of, wanted, least), step)
        if step.work == "train" and base.int8 and base.int8.in_float.keys() == file.in_float.keys():
            return Timed(timing_of(base), file.content, file, base.int8.float_speedup)
        before, after = stage.workers.on_first(
            lambda: [self._timing(Served(each, inputs)) for each in (content, file.content)]
        )
        if not file.layers or after.speedup < _LEAST_INT8_GAIN * before.speedup:
            say(f"Stage {stage.number}: int8 is no faster here, so float is kept")
            return Timed(before, content)
        return Timed(after, file.content, file, before.speedup)

    def _timing(self, served: Served) -> Timing:
        if self.target.kind != "speedup":
            return self.clock.against_reference(served, TIMING_SECONDS)
        timing = self.clock.against_reference(served, 2 * TIMING_SECONDS)
        if timing.speedup < self.target.amount < _NEAR * timing.speedup:
            return self.clock.against_reference(served, 10 * TIMING_SECONDS)
        return timing


def timing_of(stage: Result) -> Timing:
    """The same shapes take the same time. Timing them again would only add the clock's noise."""
    interval = stage.speedup_interval or (stage.speedup, stage.speedup)
    return Timing(
        [stage.latency_ms * stage.speedup, stage.latency_ms], interval, stage.timing_noisy, stage.phases
    )
