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
from .control import Control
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
        control = Control(clock, stage.folder, step.base)
        if self.quantise:
            return self._in_int8(self.quantise, stage, model, val, step, control)
        if step.work == "train":
            return Timed(timing_of(step.base))
        return Timed(on_first(lambda: self._timing(control, clock.serve(model))))

    def forward(self, stage: Stage, model: nn.Module, content: Any) -> Any:
        """A quantised file of this model, in the form that its task evaluates."""
        assert self.quantise
        return self.quantise.forward(content)

    def _in_int8(
        self, quantise: Quantisation, stage: Stage, model: nn.Module, val: Feed, step: Step, control: Control
    ) -> Timed:
        """The file stays in float where int8 is no faster."""
        clock, target, base = self.clock, self.target, step.base
        inputs = clock.batch_like(val.example())

        def speedup_of(content: bytes) -> float:
            key = f"{clock.conditions} as {checksum(content)[:16]}"
            return stage.timing(key, lambda: self._timing(control, Served(content, inputs)).speedup)

        wanted = target.amount if target.kind == "speedup" and math.isfinite(target.amount) else 0
        # A stage on the way keeps half of the gain that it aims for, or it would be for nothing.
        is_on_the_way = target.kind == "speedup" and (step.later or not target.is_binding)
        least = math.sqrt(base.speedup * step.aim) if is_on_the_way else 0
        least = base.speedup / _NEAR if step.work == "train" else least
        content, file = quantise(stage, model, val, SpeedLimits(speedup_of, wanted, least), step)
        if step.work == "train" and base.int8 and base.int8.in_float.keys() == file.in_float.keys():
            return Timed(timing_of(base), file.content, file, base.int8.float_speedup)
        exact, on_first = Served(content, inputs), stage.workers.on_first
        timing = on_first(lambda: self._timing(control, exact, Served(file.content, inputs)))
        reference, before, after = timing.ms
        if not file.layers or before < _LEAST_INT8_GAIN * after:
            say(f"Stage {stage.number}: int8 is no faster here, so float is kept")
            return Timed(on_first(lambda: self._timing(control, exact)), content)
        return Timed(timing, file.content, file, reference / before)

    def _timing(self, control: Control, *served: Served) -> Timing:
        """Its speed-up is that of the last."""
        seconds = TIMING_SECONDS * len(served)
        if self.target.kind != "speedup":
            return control.time(served, seconds)
        timing = control.time(served, 2 * seconds)
        if timing.speedup < self.target.amount < _NEAR * timing.speedup:
            return control.time(served, 10 * TIMING_SECONDS)
        return timing


def timing_of(stage: Result) -> Timing:
    """The same shapes take the same time. Timing them again would only add the clock's noise."""
    interval = stage.speedup_interval or (stage.speedup, stage.speedup)
    return Timing([stage.reference_ms, stage.latency_ms], interval, stage.timing_noisy, stage.phases)
