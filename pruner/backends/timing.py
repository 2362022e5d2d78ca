"""Measured latency, steady beside other work."""

import time
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..errors import NoisyTiming
from ..runs.records import Phases
from .crowding import queued_seconds, thread_times, was_crowded

_WARM_UP_TURNS = 2
# What it takes a model to win back the caches from the one before it. A longer pass outgrows them anyway.
_WARM_PASSES, _WARM_SECONDS = 8, 0.02
_SPELLS = 5  # The turns are split into this many, and the interval spans what each alone would give.
# Other work only ever adds time, so passes within this of the fastest are the model's own.
_UNDISTURBED = 1.25
_WIDEST_INTERVAL = 1.15
_PATIENCE = 5  # Noisy timing goes on for up to this many times as long.


class Timing(NamedTuple):
    ms: list[float]
    interval: tuple[float, float]  # Of the speed-up.
    crowded: bool = False  # Its threads queued for cores, which the interval does not show.
    phases: Phases | None = None

    @property
    def speedup(self) -> float:
        """Of the last task over the first."""
        return self.ms[0] / self.ms[-1]

    @property
    def is_noisy(self) -> bool:
        return self.crowded or self.interval[1] > _WIDEST_INTERVAL * self.interval[0]


def in_turns(tasks: Sequence[Callable[[], object]], seconds: float, passes: int = _WARM_PASSES) -> Timing:
    """Time tasks in turns, so that a busy spell meets all alike.

    A turn has up to so many `passes`, of which the last counts: a served model has the caches to itself.
    """
    for _ in range(_WARM_UP_TURNS):
        _turn(tasks, 1)
    turns: list[list[float]] = []
    before = thread_times()
    for _ in range(_PATIENCE):
        least, end = len(turns) + _SPELLS, _now() + seconds
        while len(turns) < least or _now() < end:
            turns.append(_turn(tasks, passes))
        timing = _summary(1000 * np.array(turns))._replace(crowded=was_crowded(before, thread_times()))
        if not timing.is_noisy or not seconds:
            return timing
        if timing.crowded:  # Waiting would not cure it.
            break
    warn_of_noise(timing)
    return timing


def warn_of_noise(timing: Timing) -> None:
    doubt = (
        "may be far off, as its threads had to queue for cores"
        if timing.crowded
        else "could be {:.2f}× to {:.2f}×".format(*timing.interval)
    )
    warnings.warn(
        f"Timing was noisy: a speed-up of {timing.speedup:.2f}× {doubt}. "
        "Other work is probably running. Stop it, or time on one thread with --latency-threads 1.",
        NoisyTiming,
        stacklevel=3,
    )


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


def _turn(tasks: Sequence[Callable[[], object]], passes: int) -> list[float]:
    return [_last_pass(task, passes) for task in tasks]


def _last_pass(task: Callable[[], object], passes: int) -> float:
    times = [_seconds_for(task)]
    while len(times) < passes and sum(times) < _WARM_SECONDS:
        times.append(_seconds_for(task))
    return times[-1]


def _seconds_for(task: Callable[[], object]) -> float:
    """Less any wait for a core: beside a busy process, a long pass always has one and a short pass none."""
    queued, worked, began = queued_seconds(), time.thread_time(), _now()
    task()
    taken, worked, queued = _now() - began, time.thread_time() - worked, queued_seconds() - queued
    # A wait may have fallen just outside the pass.
    return max(taken - queued, min(taken, worked))


def _now() -> float:
    # As torch.utils.benchmark's timer, whose import is slow and warns on machines without CUDA.
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
