"""Timing a stage beside the one that it builds on, whose known latency shows what other work adds.

Other work slows a large model and a small one by different factors, for minutes on end. So a ratio taken
in turns can be steady and still far off. Two stages in a row are alike, and are slowed alike.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from torch import nn

from infoprune.backends.clock import DECISION_SECONDS, Clock, Served
from infoprune.backends.timing import Timing
from infoprune.forward.copying import copied
from infoprune.moves.attribution import last_size
from infoprune.moves.plans import replay
from infoprune.runs.reader import RunFiles
from infoprune.runs.records import SLOWED, Result
from infoprune.runs.weights_file import stream_weights, take_weights


class Fastest(NamedTuple):
    ms: float
    speedup: float
    is_int8: bool


@dataclass(frozen=True)
class Control:
    """For the first worker."""

    clock: Clock
    folder: RunFiles
    base: Result | None

    def time(self, served: Sequence[Served], seconds: float = DECISION_SECONDS) -> Timing:
        """The reference and then these, as the machine would run them if it were no busier than before."""
        clock, base = self.clock, self.base
        if not base or not base.file:  # Then it has to be rebuilt, which is seldom worth it.
            timing = clock.time_served([clock.reference, *served], seconds)
            if not (base and (base.stage or clock.teacher)) or timing.ms[0] <= SLOWED * base.reference_ms:
                return timing
        timing = clock.time_served([clock.reference, self._served, *served], seconds)
        reference, control, *own = timing.ms
        timing = timing._replace(ms=[reference, *own])
        if reference <= SLOWED * base.reference_ms and control <= SLOWED * base.latency_ms:
            return timing
        share = min(1, base.latency_ms / control)
        return _with_times(timing, [min(reference, base.reference_ms), *(share * each for each in own)])

    def fastest_form(self, model: nn.Module) -> Fastest:
        reference, *own = self.time(self.clock.forms(model)).ms
        return Fastest(min(own), reference / min(own), min(own) < own[0])

    @cached_property
    def _served(self) -> Served:
        clock, folder, base = self.clock, self.folder, self.base
        assert base
        plan = folder.plan(base.stage)
        if not base.file:
            model = replay(copied(clock.original), plan, clock.example)
            take_weights(model, stream_weights(folder.checked(base.stage, "model.safetensors")))
            return clock.serve(model)
        return clock.serve_file(folder.served(base), last_size(plan))


def _with_times(timing: Timing, ms: list[float]) -> Timing:
    """The interval keeps the speed-up that was seen, so that a large correction counts as noise."""
    factor = ms[0] / ms[-1] / timing.speedup
    low, high = timing.interval
    phases = timing.phases and replace(
        timing.phases,
        prompt_speedup=factor * timing.phases.prompt_speedup,
        generation_speedup=factor * timing.phases.generation_speedup,
    )
    return timing._replace(ms=ms, interval=(low * min(1, factor), high * max(1, factor)), phases=phases)
