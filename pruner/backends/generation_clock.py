"""Timing a causal model as it is used: it reads a prompt, and then writes token by token."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from scipy.stats import binom
from torch import nn

from ..language.running import Request
from ..runs.records import Phases
from .clock import Clock, Served
from .timing import Timing, warn_of_noise

_FEWEST_TURNS, _NARROW, _PATIENCE = 6, 1.06, 15


@dataclass(frozen=True)
class GenerationClock(Clock):
    prompt_tokens: int = 64
    new_tokens: int = 16
    quantisation: str = field(default="q8_0", kw_only=True)

    @property
    def conditions(self) -> str:
        return "a request" + (f" in {self.quantisation}" if self.int8 else "")

    def forms(self, model: nn.Module) -> list[Served]:
        """Only as it is to be served."""
        return super().forms(model)[-1:]

    def time_served(self, served: Sequence[Served], seconds: float) -> Timing:
        prompt = [5 + number % 50 for number in range(self.prompt_tokens)]
        with self._running():
            generators: list[Any] = [self.backend.open(each.content, self.threads) for each in served]
            return in_pairs([partial(each.timed, prompt, self.new_tokens) for each in generators], seconds)


def in_pairs(tasks: Sequence[Callable[[], Request]], seconds: float) -> Timing:
    """Turns go on until the speed-up is known well, or for many times as long as was asked.

    A request is too long ever to run undisturbed. So each is compared with the first task's of its own turn.
    """
    for task in tasks:
        task()
    turns, began = list[list[Request]](), time.perf_counter()
    while True:
        order = -1 if len(turns) % 2 else 1  # Neither always comes after the other.
        turns.append([task() for task in tasks[::order]][::order])
        if len(turns) < _FEWEST_TURNS or (taken := time.perf_counter() - began) < seconds:
            continue
        timing = _summary(1000 * np.array(turns))
        if timing.interval[1] <= _NARROW * timing.interval[0] or taken >= _PATIENCE * seconds:
            break
    if timing.is_noisy:
        warn_of_noise(timing)
    return timing


def _summary(turns: np.ndarray) -> Timing:
    """From `[turns, tasks, parts]`. The whole follows from its parts, so that the three speed-ups agree."""
    parts = np.median(turns[:, 0], 0) * np.median(turns / turns[:, :1], 0)
    (reading, writing), ms = (parts[0] / parts[-1]).tolist(), parts.sum(1).tolist()
    # The median's 95% interval, by the sign test.
    ratios, outside = (
        np.sort(turns[:, 0].sum(1) / turns[:, -1].sum(1)),
        int(binom.ppf(0.025, len(turns), 0.5)) - 1,
    )
    ends = float(ratios[outside]), float(ratios[-1 - outside]), ms[0] / ms[-1]
    return Timing(ms, (min(ends), max(ends)), phases=Phases(reading, writing, float(parts[-1, 0] / ms[-1])))
