"""Timing a causal model's stage, and making the file that it serves."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from infoprune.runs.records import Result

from ..console import say
from ..data.feed import Feed
from ..steps.climb import Step
from ..steps.control import Control
from ..steps.quantise import Int8File
from ..steps.speed import Speed, Timed, timing_of
from ..store.stage import Stage
from .comparison import InFile


@dataclass(frozen=True)
class RequestSpeed(Speed):
    def __call__(self, stage: Stage, model: nn.Module, val: Feed, step: Step | None) -> Timed:
        clock = self.clock
        if not (step and clock.backend.suffix):
            return super().__call__(stage, model, val, step)
        if clock.int8:
            say(f"Stage {stage.number}: quantising")
        control, alike = Control(clock, stage.folder, step.base), step.base if step.work == "train" else None
        return stage.workers.on_first(lambda: self._in_a_file(model, control, alike))

    def forward(self, stage: Stage, model: nn.Module, content: Any) -> Any:
        backend: Any = self.clock.backend
        return InFile(backend.open(content, None) if stage.workers.is_first else None, model)

    def _in_a_file(self, model: nn.Module, control: Control, alike: Result | None) -> Timed:
        """A stage that is `alike` in its shapes has been timed already."""
        clock = self.clock
        exact = clock.serve(model)
        if not clock.int8:
            return Timed(
                timing_of(alike) if alike and alike.phases else self._timing(control, exact), exact.content
            )
        served = clock.in_int8(exact)
        layers = sum(isinstance(each, nn.Linear) for each in model.modules())
        file = Int8File(served.content, layers, {}, None, False)
        if alike and alike.int8:
            return Timed(timing_of(alike), served.content, file, alike.int8.float_speedup)
        timing = control.time([exact, served])
        return Timed(timing, served.content, file, timing.ms[0] / timing.ms[1])
