"""Measured latency."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn

from ..forward.inputs import Inputs, map_tensors
from ..forward.modes import measuring
from . import Runtime
from .eager import EAGER

_WARM_UP_PASSES = 2
_FEWEST_PASSES = 5


def _clock() -> float:
    # As torch.utils.benchmark's timer, whose import is slow and warns on machines without CUDA.
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def interleaved_ms(tasks: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """Each task's median time. The tasks take turns, so that a busy spell slows all alike."""
    times: list[list[float]] = [[] for _ in tasks]
    while len(times[0]) < _WARM_UP_PASSES + _FEWEST_PASSES or sum(map(sum, times)) < seconds:
        for task, taken in zip(tasks, times, strict=True):
            start = _clock()
            task()
            taken.append(_clock() - start)
    return [1000 * statistics.median(taken[_WARM_UP_PASSES:]) for taken in times]


def latencies_ms(
    models: Sequence[nn.Module], example: Inputs, batch: int, seconds: float = 0.5, runtime: Runtime = EAGER
) -> list[float]:
    """The time that each model takes for one batch of samples like `example`."""
    inputs = map_tensors(lambda each: each[:1].expand(batch, *each.shape[1:]).contiguous(), example)
    with ExitStack() as stack:
        for model in models:
            stack.enter_context(measuring(model))
        runners = [runtime.open(runtime.write(model, inputs, {})) for model in models]
        return interleaved_ms([partial(runner, inputs) for runner in runners], seconds)
