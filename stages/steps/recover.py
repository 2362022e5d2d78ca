"""Retraining a cut model, with the starting one as its teacher."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from torch import nn

from infoprune.errors import counted
from infoprune.forward.resizing import as_taken
from infoprune.quantise.shift import shift_layers, trained_as_shifts
from infoprune.runs.records import LogRow, Result, last_held
from infoprune.structure.graph import record_graph

from ..console import say
from ..store.stage import Stage
from ..tasks.evaluation import Baseline
from ..training.distill import Teacher
from ..training.optimizers import Schedule, default_rate
from ..training.probes import Probes
from ..training.step_timing import step_seconds
from ..training.trainer import Trainer
from .refit import Refit
from .select import REACH
from .start import Training
from .target import Target

_FAKE_QUANTIZED_SHARE, _FAKE_QUANTIZED_RATE = 0.2, 0.1  # Of retraining's epochs and rate.
_EXTRA_RATE = 0.3  # An extra stage is too short to recover from the full rate.
_DEEP_CUT, _LEAST_RATE = 3.0, 0.1  # The factor in MACs that gets the full rate, and the share that any gets.
_AMPLE_STEPS = 800


class Shifting(NamedTuple):
    epochs: float
    last: int | None  # How many layers, counted from the output; None for all.


@dataclass(frozen=True)
class Recovery:
    trainer: Trainer
    original: nn.Module
    baseline: Baseline
    probes: Probes
    target: Target
    epochs: float  # For all cuts together.
    shifting: Shifting | None = None
    # Under a budget: a stage's epochs, from the number of later trainings and a way to time a step.
    epochs_in_time: Callable[[Stage, int, Callable[[], tuple[float, float]]], float] | None = None

    def __call__(self, stage: Stage, model: nn.Module, earlier: list[Result]) -> Training:
        later = self.target.stages_after(stage.number, stage.manifest().timings.get(REACH, 0))
        if self.epochs_in_time:
            self._informed()  # Asking the starting model takes time, which the budget must know of.
            trainings = max(0, later) + bool(self.shifting)
            epochs, is_extra = (
                self.epochs_in_time(stage, trainings, partial(self.step_seconds, stage, model)),
                later < 0,
            )
        else:
            epochs = self.target.epochs(self.epochs, later, earlier)
            is_extra = 0 < self.epochs < sum(each.epochs for each in earlier[1:]) + 1e-9
        if is_extra:
            say(f"Stage {stage.number} is extra: the final weights were timed short of the speed-up")
        rate = min(_EXTRA_RATE if is_extra else 1.0, self._rate_for(model, last_held(earlier), epochs))
        return Training(epochs, self.retrain(stage, model, epochs, rate))

    def retrain(self, stage: Stage, model: nn.Module, epochs: float, rate: float = 1.0) -> list[LogRow]:
        """Train at this share of the usual rate, or with no epochs refit in closed form."""
        if not epochs:
            Refit(self.trainer, self.original)(stage, model)
            return []
        trainer = self._informed()
        log = trainer.train(stage, model, self._schedule(epochs, rate), self._teacher())
        Refit(trainer, self.original).refresh_statistics(stage, model, len(log))
        return log

    def train_shifts(self, stage: Stage, model: nn.Module) -> Training:
        assert self.shifting
        epochs, last = self.shifting
        if self.epochs_in_time:
            epochs = self.epochs_in_time(stage, 0, partial(self.step_seconds, stage, model))
        layers = shift_layers(model, record_graph(model, self.trainer.feed.example()))[-(last or 0) :]
        say(f"Stage {stage.number}: rounding {counted(len(layers), 'layer')} to powers of two")
        with trained_as_shifts(model, layers):
            log = self._unsharded().retrain(stage, model, epochs) if epochs else []
            if not epochs:
                Refit(self.trainer, self.original).estimate_statistics(stage, model)
        return Training(epochs, log, tuple(layers))

    def train_fake_quantized(self, stage: Stage, model: nn.Module) -> None:
        """Validation would judge the model without its fake quantisation, so the last weights count."""
        schedule = self._schedule(_FAKE_QUANTIZED_SHARE * self.epochs, _FAKE_QUANTIZED_RATE)
        say(f"Stage {stage.number}: training with fake quantisation for {counted(schedule.epochs, 'epoch')}")
        trainer = replace(self._unsharded()._informed(), keeps_best=False)
        trainer.train(stage, model, schedule, self._teacher(), kind="faking")

    def step_seconds(self, stage: Stage, model: nn.Module, taught: bool = True) -> tuple[float, float]:
        return step_seconds(
            self.trainer, stage, model, self._schedule(1, 1), self._teacher() if taught else None
        )

    def _informed(self) -> Trainer:
        """The trainer, with what the starting model shows. Sharded training would have moved that away."""
        trainer = self.trainer
        task = self.probes.balanced_task if trainer.settings.distill else trainer.task
        mirrors = trainer.chooses_augment and self.probes.mirroring_is_harmless
        return replace(trainer, task=task, mirrors=mirrors, failure=self.baseline.judge())

    def _rate_for(self, model: nn.Module, before: Result, epochs: float) -> float:
        """A light cut gets a gentle rate. Fewer steps do less harm, and need to be larger to get as far."""
        if not self.trainer.task.recipe.rate_follows_cut or self.trainer.settings.lr:
            return 1.0
        macs = record_graph(model, as_taken(model, self.trainer.feed.example())).macs
        depth = math.log(max(1, before.macs / max(1, macs)), _DEEP_CUT)
        boost = math.sqrt(max(1, _AMPLE_STEPS / max(1, epochs * self.trainer.steps_per_epoch)))
        return min(1.0, max(_LEAST_RATE, depth**2) * boost)

    def _schedule(self, epochs: float, share: float) -> Schedule:
        given, recipe = self.trainer.settings, self.trainer.task.recipe
        optimizer = given.optimizer or recipe.optimizer
        rate = share * (given.lr or default_rate(optimizer, self.original, recipe.rate_share))
        shape = given.schedule, given.warmup, given.milestones
        return Schedule(epochs, optimizer, rate, given.weight_decay, *shape, given.adascale)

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
        return Teacher(self.original, trainer.structure, trainer.feed.example(), trainer.task)
