"""Timing a causal model as it is used: it reads a prompt, and then writes token by token."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from ..language.running import Generator
from ..runs.records import Phases
from .clock import Clock, Served
from .timing import Request, Timing, in_turns


@dataclass(frozen=True)
class GenerationClock(Clock):
    prompt_tokens: int = 64
    new_tokens: int = 16
    quantisation: str = "q8_0"  # What `int8` stands for.

    @property
    def conditions(self) -> str:
        return "a request" + (f" in {self.quantisation}" if self.int8 else "")

    def in_int8(self, served: Served) -> Served:
        backend: Any = self.backend
        return served._replace(content=backend.quantised(served.content, self.quantisation))

    def timings(self, model: nn.Module) -> list[Timing]:
        """Only as it is to be served."""
        served = self.serve(model)
        return [self.against_reference(self.in_int8(served) if self.int8 else served)]

    def time_served(self, served: Sequence[Served], seconds: float) -> Timing:
        requests: list[list[Request]] = [[] for _ in served]
        prompt = [5 + number % 50 for number in range(self.prompt_tokens)]

        def request(generator: Generator, done: list[Request]) -> Request:
            done.append(generator.timed(prompt, self.new_tokens))
            return done[-1]

        with self._running():
            generators: list[Any] = [self.backend.open(each.content, self.threads) for each in served]
            timing = in_turns(
                [partial(request, *each) for each in zip(generators, requests, strict=True)],
                seconds,
                are_long=True,
            )
        # The whole follows from its parts, so that the three speed-ups agree. The first request warmed up.
        medians = np.array([np.median(each[1:], 0) for each in requests])
        (reading, writing), ms = (medians[0] / medians[-1]).tolist(), (1000 * medians.sum(1)).tolist()
        ends = (*timing.interval, ms[0] / ms[-1])
        phases = Phases(reading, writing, float(medians[-1, 0] / medians[-1].sum()))
        return Timing(ms, (min(ends), max(ends)), timing.crowded, phases)
