"""Giving a stage's model its weights: stage 0's training, and later stages' retraining or refit."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from infoprune.forward.copying import copied
from infoprune.forward.frozen import Frozen, chunk_size, to_default_layout, to_fastest_layout
from infoprune.forward.inputs import Inputs, in_layout
from infoprune.forward.modes import batch_norms
from infoprune.forward.resizing import as_taken
from infoprune.moves.refit import reestimate_batch_norm, refit
from infoprune.quantise.shift import shift_layers, trained_as_shifts
from infoprune.saved.records import Cut, LogRow, Origin, Result, last_held, removed_by
from infoprune.structure.branches import Structure
from infoprune.structure.discovery import analyse
from infoprune.structure.graph import record_graph

from ..config.settings import usual_optimizer
from ..console import counted, progress, say
from ..report.moves import plan_in_words
from ..store.stage import Stage
from ..tasks.evaluation import evaluate
from ..training.distill import PHOTOS, SMALL_IMAGES, TEXTS, Teacher
from ..training.head import fit_head
from ..training.pace import step_seconds
from ..training.recipe import Recipe, default_rate
from ..training.trainer import Trainer
from ..workers.seeds import Draw, generator
from .target import Target

_STARTING_EPOCHS = {"scratch": 30.0, "new head": 3.0, "trained": 0.0}
_STARTING_EPOCHS_FOR_PHOTOS = {"new head": 6.0}  # Their views differ more, and so take longer to learn.
_STARTING_RATE = {"scratch": 2.0, "new head": 0.5, "trained": 0.5}  # Relative to retraining's.
_FAKED_SHARE, _FAKED_RATE = 0.2, 0.1  # Of retraining's epochs and rate, for fine-tuning under int8.
_EXTRA_RATE = 0.3
_DEEP_CUT, _LEAST_RATE = 3.0, 0.1  # The factor in MACs that gets the full rate, and the share that any gets.
_AMPLE_STEPS = 800
_STALE_SHARE = 0.05
_REFIT_PIXELS = 2048 * 32 * 32


class Training(NamedTuple):
    epochs: float
    log: list[LogRow]
    shifted: tuple[str, ...] = ()  # The layers whose weights it left as powers of two.


class Shifting(NamedTuple):
    epochs: float
    last: int | None  # How many layers, counted from the output; None for all.


def starting_epochs(trainer: Trainer, origin: Origin) -> float:
    usual = _STARTING_EPOCHS | (_STARTING_EPOCHS_FOR_PHOTOS if trainer.photos else {})
    return usual[origin] if trainer.settings.train_epochs is None else trainer.settings.train_epochs


@dataclass(frozen=True)
class Recovery:
    trainer: Trainer
    original: nn.Module
    structure: Structure  # Of the original.
    origin: Origin
    target: Target
    start_epochs: float
    epochs: float  # For all cuts together.
    shifting: Shifting | None = None
    # Under a budget: a stage's epochs, from the number of later trainings and a way to time a step.
    epochs_in_time: Callable[[Stage, int, Callable[[], tuple[float, float]]], float] | None = None

    def train_start(self, stage: Stage) -> Training:
        trainer, settings, model = self.trainer, self.trainer.settings, self.original
        epochs, new_head = self.start_epochs, None
        if self.origin == "new head":
            classes = len(trainer.task.classes)
            say(f"Stage 0: the model gets a new head for these {classes} classes")
            new_head = partial(
                fit_head, model, self.structure.graph, trainer.feed, trainer.seed, stage.workers
            )
        if not epochs:
            if new_head:
                new_head()
            return Training(epochs, [])
        work = "training from scratch" if self.origin == "scratch" else "fine-tuning"
        say(f"Stage 0: {work} for {counted(epochs, 'epoch')} (--train-epochs)")
        optimizer = usual_optimizer(trainer.reads_texts)
        rate = default_rate(optimizer, model, trainer.reads_texts)
        rate *= 1 if trainer.reads_texts else _STARTING_RATE[self.origin]
        recipe = Recipe(epochs, optimizer, settings.train_lr or rate)
        return Training(epochs, trainer.train(stage, model, recipe, prepare=new_head))

    def retrain(self, stage: Stage, model: nn.Module, plan: list[Cut], earlier: list[Result]) -> Training:
        say(f"Stage {stage.number}: {plan_in_words(plan, len(self.structure.branches))}")
        if self.epochs_in_time:
            later = self.target.stages_after(stage, removed_by(plan))
            is_extra, later = later < 0, max(0, later) + bool(self.shifting)
            epochs = self.epochs_in_time(stage, later, partial(self.step_seconds, stage, model))
        else:
            is_extra = self.target.is_extra(self.epochs, earlier)
            epochs = self.target.epochs(self.epochs, stage, removed_by(plan), earlier)
        # An extra stage is too short to recover from the full rate.
        pace = min(_EXTRA_RATE if is_extra else 1.0, self._pace_for(model, last_held(earlier), epochs))
        return Training(epochs, self.recover(stage, model, epochs, pace))

    def _pace_for(self, model: nn.Module, before: Result, epochs: float) -> float:
        """After a light cut, the full rate would destroy more than a few photos can teach back.

        Fewer steps do less harm, and need to be larger to get as far.
        """
        if not self.trainer.photos or self.trainer.settings.lr:
            return 1.0
        macs = record_graph(model, as_taken(model, self.trainer.feed.example())).macs
        depth = math.log(max(1, before.macs / max(1, macs)), _DEEP_CUT)
        haste = math.sqrt(max(1, _AMPLE_STEPS / max(1, epochs * self.trainer.steps_per_epoch)))
        return min(1.0, max(_LEAST_RATE, depth**2) * haste)

    def step_seconds(self, stage: Stage, model: nn.Module, taught: bool = True) -> tuple[float, float]:
        return step_seconds(
            self.trainer, stage, model, self._recipe(1, 1), self._teacher() if taught else None
        )

    def train_shifts(self, stage: Stage, model: nn.Module) -> Training:
        assert self.shifting
        epochs, last = self.shifting
        if self.epochs_in_time:
            epochs = self.epochs_in_time(stage, 0, partial(self.step_seconds, stage, model))
        layers = shift_layers(model, record_graph(model, self.trainer.feed.example()))[-(last or 0) :]
        say(f"Stage {stage.number}: rounding {counted(len(layers), 'layer')} to powers of two")
        with trained_as_shifts(model, layers):
            log = self._unsharded().recover(stage, model, epochs) if epochs else []
            if not epochs:
                reestimate_batch_norm(model, self._sample(stage, torch.contiguous_format))
                stage.workers.copy_from_first(model)
        return Training(epochs, log, tuple(layers))

    def fine_tune_faked(self, stage: Stage, model: nn.Module) -> None:
        """Validation would judge the model without its fake quantisation, so the last weights count."""
        recipe = self._recipe(_FAKED_SHARE * self.epochs, _FAKED_RATE)
        say(f"Stage {stage.number}: fine-tuning with fake quantisation for {counted(recipe.epochs, 'epoch')}")
        trainer = replace(self._unsharded().trainer, keeps_best=False)
        trainer.train(stage, model, recipe, self._teacher(), kind="faking")

    def recover(self, stage: Stage, model: nn.Module, epochs: float, pace: float = 1.0) -> list[LogRow]:
        if not epochs:
            self._refit(stage, model)
            return []
        log = self.trainer.train(stage, model, self._recipe(epochs, pace), self._teacher())
        if any((1 - (norm.momentum or 1)) ** len(log) > _STALE_SHARE for norm in batch_norms(model)):
            self._refresh_statistics(stage, model)
        return log

    def _recipe(self, epochs: float, pace: float) -> Recipe:
        given, texts = self.trainer.settings, self.trainer.reads_texts
        optimizer = given.optimizer or usual_optimizer(texts)
        rate = pace * (given.lr or default_rate(optimizer, self.original, texts))
        shape = given.schedule, given.warmup, given.milestones
        return Recipe(epochs, optimizer, rate, given.weight_decay, *shape, given.adascale)

    def _unsharded(self) -> "Recovery":
        """Rounding hooks into the model's own weights, which a sharded copy does not have."""
        settings = self.trainer.settings.model_copy(update={"parallel": "ddp"})
        return replace(self, trainer=replace(self.trainer, settings=settings))

    def _teacher(self) -> Teacher | None:
        """One that has seen texts is worth keeping, unless it is sharded for a training."""
        return (
            self._kept_teacher
            if self.trainer.reads_texts and not self.trainer.shards
            else self._new_teacher()
        )

    @cached_property
    def _kept_teacher(self) -> Teacher | None:
        return self._new_teacher()

    def _new_teacher(self) -> Teacher | None:
        trainer = self.trainer
        if not trainer.settings.distill:
            return None
        balance = TEXTS if trainer.reads_texts else PHOTOS if trainer.photos else SMALL_IMAGES
        return Teacher(self.original, self.structure, trainer.feed.example(), trainer.task, balance)

    def _refresh_statistics(self, stage: Stage, model: nn.Module) -> None:
        """After few steps, BatchNorm's running statistics are still partly the uncut model's."""
        trainer, fresh = self.trainer, copied(model)
        reestimate_batch_norm(fresh, self._sample(stage, torch.contiguous_format))
        stage.workers.copy_from_first(fresh)
        old, new = (
            evaluate(each, trainer.task, trainer.val, stage.workers, "Validating").metric
            for each in (model, fresh)
        )
        if new - old > 2 * math.sqrt(old * (100 - old) / len(trainer.val)):  # Beyond the noise.
            say(f"Stage {stage.number}: BatchNorm's statistics lagged, and are estimated anew")
            model.load_state_dict(fresh.state_dict())

    def _sample(self, stage: Stage, layout: torch.memory_format) -> list[Inputs]:
        feed = self.trainer.feed
        count = max(256, _REFIT_PIXELS // math.prod(feed.image_size or (32, 32)))
        chosen = generator(self.trainer.seed, Draw.REFIT, stage.number).permutation(len(feed))[:count]
        chosen = chosen[feed.by_length(chosen)]
        # BatchNorm's statistics depend on the batch size, so the thread count must not set it.
        size = max(32, chunk_size(self.structure.graph, feed.device, threads=1))
        return [
            in_layout(feed.batch(part)[0], layout)
            for part in np.array_split(chosen, max(1, len(chosen) // size))
        ]

    def _refit(self, stage: Stage, model: nn.Module) -> None:
        """Every worker does the same work, so that none waits for another past the time-out."""
        example = self.trainer.feed.example()
        teacher = Frozen(self.original, self.structure.graph, example).model
        batches = self._sample(stage, to_fastest_layout(model, example))
        structure = analyse(model, example)
        reestimate_batch_norm(model, batches)
        with progress(f"Stage {stage.number}: refitting", len(structure.branches) + 1, "unit") as bar:
            for _ in refit(model, structure, teacher, self.structure, batches):
                stage.workers.stop_if_asked()
                bar.update()
        to_default_layout(model)
        stage.workers.copy_from_first(model)
