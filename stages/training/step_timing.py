"""How long a training step takes."""

import time
from dataclasses import replace
from itertools import cycle

import numpy as np
from torch import nn

from infoprune.forward.copying import copied

from ..store.stage import Stage
from ..workers.group import Workers
from ..workers.seeds import globals_restored
from .distill import Teacher
from .optimizers import Schedule
from .trainer import Trainer

_MOST_STEPS = 12
_SECONDS = 2.0


def step_seconds(
    trainer: Trainer, stage: Stage, model: nn.Module, schedule: Schedule, teacher: Teacher | None
) -> tuple[float, float]:
    """In the first epoch and in later ones, as timed on a copy by this worker alone."""
    batches, alone = trainer.batches(stage.number), Workers(stage.workers.device)
    if teacher and "zoom" in batches.augment:
        batches = replace(batches, blends=True)
    schedule = replace(schedule, adascale=False)
    with globals_restored(), trainer.stepping(copied(model), schedule, teacher, alone) as (stepper, layout):
        stream, steps = trainer.stream(batches, stage.workers, layout), cycle(batches.usual_steps())

        def timed(step: int) -> float:
            began = time.perf_counter()
            float(stepper(stream.of(range(step, step + 1)), stream.shares, 0))
            return time.perf_counter() - began

        timed(next(steps))
        pairs: list[tuple[float, float]] = []
        while not pairs or (len(pairs) < _MOST_STEPS and np.sum(pairs) < _SECONDS):
            first = timed(step := next(steps))
            pairs.append(
                (first, timed(step) if trainer.outside or (teacher and trainer.reads_texts) else first)
            )
    first, later = np.median(pairs, 0).tolist()
    return first, later
