"""Timing a model in turns with the starting one."""

from dataclasses import dataclass
from functools import cached_property

from torch import nn

from infoprune.errors import RunError
from infoprune.forward.inputs import Inputs
from infoprune.runtimes.timing import Clock, Served, Timing

DECISION_SECONDS = 1.0  # Spent timing each cut that a speed-up target considers.


@dataclass(frozen=True)
class Stopwatch:
    clock: Clock
    original: nn.Module
    example: Inputs
    int8: bool = False  # Whether cut models are served in int8, where that is faster.

    @property
    def conditions(self) -> str:
        """What a stored timing holds for, of all that may change in a run."""
        return f"batch {self.clock.batch}" + (" in int8" if self.int8 else "")

    @cached_property
    def start(self) -> Served:
        """Written on first use, which is after stage 0 has its weights."""
        return self.clock.serve(self.original, self.example)

    def against_start(self, served: Served, seconds: float) -> Timing:
        return self.clock.time_served([self.start, served], seconds)

    def timings(self, model: nn.Module) -> list[Timing]:
        """In float; and then in int8, if that is asked for."""
        served = self.clock.serve(model, self.example)
        forms = [served, quantised_for_timing(served)] if self.int8 else [served]
        return [self.against_start(each, DECISION_SECONDS) for each in forms]

    def int8_alone(self) -> float:
        """The uncut model's speed-up in int8, or 1 if the quantiser cannot take it."""
        try:
            return self.against_start(quantised_for_timing(self.start), DECISION_SECONDS / 2).speedup
        except RunError:
            return 1.0

    def speedup(self, model: nn.Module) -> float:
        """In the faster form, since that is the one that a stage keeps."""
        return max(timing.speedup for timing in self.timings(model))


def quantised_for_timing(served: Served) -> Served:
    from infoprune.quantise.int8 import Quantiser  # ONNX is optional.

    return served._replace(content=Quantiser(served.content).quantised({}))
