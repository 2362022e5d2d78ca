"""Measured latency, steady beside other work."""

import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from ..forward.inputs import Inputs, map_tensors
from ..forward.modes import measuring
from . import RUNTIMES

_WARM_UP_TURNS = 2
_SPELLS = 5  # The turns are split into this many, and the interval spans what each alone would give.
_UNDISTURBED = (
    1.25  # Other work only ever adds time, so passes within this of the fastest are the model's own.
)
_WIDEST_INTERVAL = 1.15
_PATIENCE = 5  # Noisy timing goes on for up to this many times as long.


class Timing(NamedTuple):
    ms: list[float]
    interval: tuple[float, float]  # Of the speed-up.

    @property
    def speedup(self) -> float:
        """Of the last task over the first."""
        return self.ms[0] / self.ms[-1]

    @property
    def is_noisy(self) -> bool:
        return self.interval[1] > _WIDEST_INTERVAL * self.interval[0]


@dataclass(frozen=True)
class Clock:
    """Times models as they will be served."""

    runtime: str = "torch"
    batch: int = 1
    threads: int | None = None  # None leaves that to the runtime.

    def time(self, models: Sequence[nn.Module], example: Inputs, seconds: float = 0.5) -> Timing:
        inputs, runtime = self.batch_like(example), RUNTIMES[self.runtime]
        with ExitStack() as stack:
            for model in models:
                stack.enter_context(measuring(model))
            return self.time_served([runtime.write(model, inputs, {}) for model in models], example, seconds)

    def time_served(self, served: Sequence[object], example: Inputs, seconds: float) -> Timing:
        """For models that the runtime has already written."""
        inputs, runtime = self.batch_like(example), RUNTIMES[self.runtime]
        with ExitStack() as stack, torch.no_grad():
            if self.threads:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self.threads)
            return in_turns([partial(runtime.open(each, self.threads), inputs) for each in served], seconds)

    def batch_like(self, example: Inputs) -> Inputs:
        return map_tensors(lambda each: each[:1].expand(self.batch, *each.shape[1:]).contiguous(), example)


def in_turns(tasks: Sequence[Callable[[], object]], seconds: float) -> Timing:
    """The tasks take turns, so that a busy spell meets all alike."""
    for _ in range(_WARM_UP_TURNS):
        _turn(tasks)
    turns: list[list[float]] = []
    for _ in range(_PATIENCE):
        least, end = len(turns) + _SPELLS, _now() + seconds
        while len(turns) < least or _now() < end:
            turns.append(_turn(tasks))
        timing = _summary(1000 * np.array(turns))
        if not timing.is_noisy or not seconds:
            return timing
    low, high = timing.interval
    warnings.warn(
        f"Timing was noisy: a speed-up of {timing.speedup:.2f}× could be {low:.2f}× to {high:.2f}×. "
        "Other work is probably running. Stop it, or time on one thread with --latency-threads 1.",
        stacklevel=2,
    )
    return timing


def _summary(turns: np.ndarray) -> Timing:
    def undisturbed(part: np.ndarray) -> list[float]:
        return [float(np.median(times[times <= _UNDISTURBED * times.min()])) for times in part.T]

    spells = np.array_split(turns, _SPELLS)
    ms, by_spell = undisturbed(turns), [undisturbed(spell) for spell in spells]
    if any((spell.min(0) > _UNDISTURBED * turns.min(0)).any() for spell in spells):
        # Quiet passes are rare, and the shorter task would get more of them.
        ms = np.median(turns, 0).tolist()
    ratios = [each[0] / each[-1] for each in (ms, *by_spell)]
    return Timing(ms, (min(ratios), max(ratios)))


def _turn(tasks: Sequence[Callable[[], object]]) -> list[float]:
    marks = [_now()]
    for task in tasks:
        task()
        marks.append(_now())
    return np.diff(marks).tolist()


def _now() -> float:
    # As torch.utils.benchmark's timer, whose import is slow and warns on machines without CUDA.
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
