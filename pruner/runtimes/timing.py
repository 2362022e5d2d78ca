"""Measured latency, steady beside other work."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import NoisyTiming
from ..forward.inputs import Inputs, map_tensors
from ..forward.modes import measuring
from ..forward.resizing import as_taken
from ..structure.layers import Layer
from . import RUNTIMES
from .crowding import queued_seconds, thread_times, was_crowded

_WARM_UP_TURNS = 2
_SPELLS = 5  # The turns are split into this many, and the interval spans what each alone would give.
# Other work only ever adds time, so passes within this of the fastest are the model's own.
_UNDISTURBED = 1.25
_WIDEST_INTERVAL = 1.15
_SMALLEST_SET = 2**18
_PATIENCE = 5  # Noisy timing goes on for up to this many times as long.


class Timing(NamedTuple):
    ms: list[float]
    interval: tuple[float, float]  # Of the speed-up.
    crowded: bool = False  # Its threads queued for cores, which the interval does not show.

    @property
    def speedup(self) -> float:
        """Of the last task over the first."""
        return self.ms[0] / self.ms[-1]

    @property
    def is_noisy(self) -> bool:
        return self.crowded or self.interval[1] > _WIDEST_INTERVAL * self.interval[0]


class Served(NamedTuple):
    content: Any  # As the runtime wrote it.
    inputs: Inputs  # A batch that it takes.

    @property
    def at_hand(self) -> Inputs:
        """A file takes its inputs from the host. Fetching them from the run's GPU is not its time."""
        return map_tensors(Tensor.cpu, self.inputs) if isinstance(self.content, bytes) else self.inputs


@dataclass(frozen=True)
class Clock:
    """Times models as they will be served."""

    runtime: str = "torch"
    batch: int = 1
    threads: int | None = None  # None leaves that to the runtime.

    def serve(self, model: nn.Module, example: Inputs) -> Served:
        inputs = self.batch_like(as_taken(model, example))
        with measuring(model):
            return Served(RUNTIMES[self.runtime].write(model, inputs, {}), inputs)

    def time(self, models: Sequence[nn.Module], example: Inputs, seconds: float = 0.5) -> Timing:
        return self.time_served([self.serve(model, example) for model in models], seconds)

    def time_served(self, served: Sequence[Served], seconds: float) -> Timing:
        runtime = RUNTIMES[self.runtime]
        with self.running(), ExitStack() as stack:
            for each in served:
                if isinstance(each.content, nn.Module):
                    stack.enter_context(measuring(each.content))
            tasks = [partial(runtime.open(each.content, self.threads), each.at_hand) for each in served]
            return in_turns(tasks, seconds)

    def time_layers(
        self, layers: Sequence[Layer], device: torch.device, params: int, int8: bool
    ) -> list[float]:
        """Milliseconds for each. They are timed in sets with about this many weights, as a model has."""
        time_set = RUNTIMES[self.runtime].time_layers
        assert time_set
        sets = np.cumsum([layer.params for layer in layers]) // max(params, _SMALLEST_SET)
        return [
            ms
            for _, members in groupby(zip(sets, layers, strict=True), itemgetter(0))
            for ms in time_set([layer for _, layer in members], self, device, int8)
        ]

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack, torch.no_grad():
            if torch.are_deterministic_algorithms_enabled():  # Nobody serves with those kernels.
                lenient = torch.is_deterministic_algorithms_warn_only_enabled()
                stack.callback(torch.use_deterministic_algorithms, True, warn_only=lenient)
                torch.use_deterministic_algorithms(False)
            if self.threads:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self.threads)
            yield

    def batch_like(self, example: Inputs) -> Inputs:
        return map_tensors(lambda each: each[:1].expand(self.batch, *each.shape[1:]).contiguous(), example)


def in_turns(tasks: Sequence[Callable[[], object]], seconds: float) -> Timing:
    """The tasks take turns, so that a busy spell meets all alike."""
    for _ in range(_WARM_UP_TURNS):
        _turn(tasks)
    turns: list[list[float]] = []
    before = thread_times()
    for _ in range(_PATIENCE):
        least, end = len(turns) + _SPELLS, _now() + seconds
        while len(turns) < least or _now() < end:
            turns.append(_turn(tasks))
        timing = _summary(1000 * np.array(turns))._replace(crowded=was_crowded(before, thread_times()))
        if not timing.is_noisy or not seconds:
            return timing
        if timing.crowded:  # Waiting would not cure it.
            break
    doubt = (
        "may be far off, as its threads had to queue for cores"
        if timing.crowded
        else "could be {:.2f}× to {:.2f}×".format(*timing.interval)
    )
    warnings.warn(
        f"Timing was noisy: a speed-up of {timing.speedup:.2f}× {doubt}. "
        "Other work is probably running. Stop it, or time on one thread with --latency-threads 1.",
        NoisyTiming,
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
    return [_seconds_for(task) for task in tasks]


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
