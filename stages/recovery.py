"""Giving a stage's model its weights: stage 0's training, and later stages' retraining or refit."""

import math

import numpy as np
from torch import nn

from infoprune.inference import chunk_size, frozen_copy, to_default_layout, to_fastest_layout
from infoprune.refit import reestimate_batch_norm, refit
from infoprune.structure.discovery import analyse

from .chance import Draw, generator
from .console import counted, progress, say
from .job import Job
from .training.distill import Teacher
from .training.head import fit_head
from .training.loop import LOG_HEADER, train
from .training.recipe import Recipe, default_rate

_STARTING_EPOCHS = {"scratch": 30.0, "new head": 3.0, "trained": 0.0}
_STARTING_RATE = {"scratch": 2.0, "new head": 0.5, "trained": 0.5}  # Relative to retraining's.
_REFIT_PIXELS = 2048 * 32 * 32


def starting_epochs(job: Job) -> float:
    return (
        _STARTING_EPOCHS[job.record["origin"]] if job.config.train_epochs is None else job.config.train_epochs
    )


def train_start(job: Job) -> str:
    origin, epochs, model = job.record["origin"], starting_epochs(job), job.original
    prepare = (lambda: fit_head(job, model)) if origin == "new head" else None
    if origin == "new head":
        say(
            f"Stage 0: the hub model knows other classes, so it gets a new head for these "
            f"{len(job.data.classes)}" + f", and is fine-tuned for {counted(epochs, 'epoch')}" * (epochs > 0)
        )
    elif epochs:
        say(
            f"Stage 0: {'training from scratch' if origin == 'scratch' else 'fine-tuning'} "
            f"for {counted(epochs, 'epoch')} (--train-epochs)"
        )
    if epochs:
        rate = job.config.train_lr or _STARTING_RATE[origin] * default_rate("muon", model)
        return train(job, 0, model, Recipe(epochs, "muon", rate), prepare=prepare)
    if prepare:
        prepare()
    return LOG_HEADER


def recover(job: Job, stage: int, model: nn.Module, epochs: float) -> str:
    config = job.config
    if not epochs:
        _refit(job, stage, model)
        return LOG_HEADER
    rate = config.lr or default_rate(config.optimizer, job.original)
    recipe = Recipe(
        epochs, config.optimizer, rate, config.weight_decay, config.schedule, config.warmup, config.milestones
    )
    return train(
        job,
        stage,
        model,
        recipe,
        Teacher(job.original, job.structure, job.example) if config.distill else None,
    )


def _refit(job: Job, stage: int, model: nn.Module) -> None:
    """Every worker does the same work, so that none waits for another past the time-out."""
    feed = job.feeds["train"]
    count = max(256, _REFIT_PIXELS // math.prod(feed.preprocessing.size))
    chosen = generator(job.config.seed, Draw.REFIT, stage).permutation(len(feed))[:count]
    teacher = frozen_copy(job.original, job.structure.graph, job.example)
    layouts = [to_fastest_layout(each, job.example) for each in (teacher, model)]
    # BatchNorm's statistics depend on the batch size, so the thread count must not set it.
    size = max(32, chunk_size(job.structure.graph, feed.device, threads=1))
    parts = np.array_split(chosen, max(1, len(chosen) // size))
    batches = [feed.batch(part)[0].contiguous(memory_format=layouts[1]) for part in parts]
    structure = analyse(model, job.example)
    reestimate_batch_norm(model, batches)
    with progress(f"Stage {stage}: refitting", len(structure.branches) + 1, "unit") as bar:
        for _ in refit(model, structure, teacher, job.structure, batches):
            job.workers.stop_if_asked()
            bar.update()
    to_default_layout(model)
    job.workers.copy_from_first(model)
