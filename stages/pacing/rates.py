"""How fast this machine does the few things that a run consists of."""

import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import NamedTuple

import numpy as np
import torch

from infoprune.backends.clock import Clock
from infoprune.errors import RunError
from infoprune.forward.frozen import Frozen
from infoprune.forward.inputs import in_layout

from ..steps.recover import Recovery
from ..store.stage import Stage

_USUAL_MACS_PER_SECOND = 4e10
_FORWARD_SECONDS = 0.5


class Rates(NamedTuple):
    """Seconds on one worker, for the starting model."""

    forward: float  # For a sample.
    step: float  # Of training, with no teacher.
    export: float  # To the runtime.
    quantise: float


KEYS = [f"seconds: {name}" for name in Rates._fields]


def usual_rates(recovery: Recovery, clock: Clock, workers: int) -> Rates:
    """Unmeasured, and good only for the shares of a run's parts."""
    graph, batch = recovery.trainer.structure.graph, recovery.trainer.settings.batch_size
    forward = max(graph.macs, 1e6) / _USUAL_MACS_PER_SECOND
    export = 3 + graph.params / 1e7 if clock.backend.suffix else 0
    return Rates(forward, 4 * forward * batch / workers, export, export * clock.int8)


def measured_rates(recovery: Recovery, clock: Clock, stage: Stage) -> Rates:
    feed, model = recovery.trainer.feed, recovery.original
    frozen = Frozen(model, recovery.trainer.structure.graph, feed.example())
    positions = np.arange(len(feed))
    if (lengths := feed.lengths) is not None:
        positions = np.argsort(abs(lengths - lengths.mean()), kind="stable")
    inputs = in_layout(feed.batch(positions[: frozen.chunk])[0], frozen.layout)
    with torch.no_grad():
        passes = [_seconds(lambda: frozen.logits(inputs))]
        while len(passes) < 3 or sum(passes) < _FORWARD_SECONDS:
            passes.append(_seconds(lambda: frozen.logits(inputs)))
    forward = float(np.median(passes[1:])) / len(positions[: frozen.chunk])

    began = time.perf_counter()
    served = clock.serve(model)
    export = time.perf_counter() - began
    quantise = 0.0
    if clock.backend.quantises:
        # A float run only compares itself with int8, and can do without.
        with nullcontext() if clock.int8 else suppress(RunError):
            quantise = _seconds(lambda: clock.in_int8(served))
    return Rates(forward, recovery.step_seconds(stage, model, taught=False)[1], export, quantise)


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - began
