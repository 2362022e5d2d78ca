"""Retraining a cut model, with the starting one as its teacher."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from torch import nn

from infoprune.errors import counted
from infoprune.forward.resizing import as_taken
from infoprune.language.notes import is_causal
from infoprune.quantise.shift import shift_layers, trained_as_shifts
from infoprune.runs.records import LogRow, Result
from infoprune.structure.graph import record_graph

from ..console import say
from ..store.stage import Stage
from ..tasks.evaluation import Baseline
from ..training.deadline import Deadline
from ..training.distill import Teacher
from ..training.optimizers import Schedule, default_rate
from ..training.probes import Probes
from ..training.step_timing import step_seconds
from ..training.trainer import Trainer
from .climb import Step
from .refit import Refit
from .start import Training

_FAKE_QUANTIZED_SHARE, _FAKE_QUANTIZED_RATE = 0.2, 0.1  # Of retraining's epochs and rate.
_OVERDRAWN_RATE = 0.3  # A stage past the budget is too short to recover from the full rate.
_DEEP_CUT = 3.0  # The factor in MACs that gets the full rate.
_AMPLE_STEPS = 800


@dataclass(frozen=True)
class Recovery:
    trainer: Trainer
    original: nn.Module
    baseline: Baseline
    probes: Probes
    epochs: float  # For all stages together, where no time is given.
    shift_layers: int | None = None  # How many are rounded, counted from the output; None for all.

    def __call__(self, stage: Stage, model: nn.Module, step: Step) -> Training:
        if step.work == "measure":
            return Training(0, [])
        if step.work == "shift":
            return self._train_shifts(stage, model, step)
        if self.epochs:
            self._informed()  # Asking the starting model takes time, which the budget must know of.
        epochs, deadline, is_overdrawn = step.budget.for_stage(stage, step.share, step.later)
        if step.work == "train":
            say(f"Stage {stage.number}: training stage {step.base.stage} for longer")
        if is_overdrawn:
            say(f"Stage {stage.number} is past the budget, since the target is not met yet")
        # The last training is long enough to mend what the brief ones before it left.
        rate = self._rate_for(model, step.base if step.work == "cut" and step.later else step.start, epochs)
        # Its own features would only hold an uncut model back from an outside teacher.
        is_uncut = step.work == "train" and not stage.numbered(step.base.stage).plan()
        recovery = self._with(distill=False) if is_uncut and self.trainer.outside else self
        rate = min(rate, _OVERDRAWN_RATE) if is_overdrawn else rate
        log = recovery.retrain(stage, model, epochs, rate, deadline)
        return Training(len(log) / self.trainer.steps_per_epoch if deadline else epochs, log)

    def retrain(
        self,
        stage: Stage,
        model: nn.Module,
        epochs: float,
        rate: float = 1.0,
        deadline: Deadline | None = None,
    ) -> list[LogRow]:
        """Train at this share of the usual rate, or with no epochs refit in closed form."""
        if not epochs:
            if not is_causal(model):  # Its cut has refitted it.
                Refit(self.trainer, self.original)(stage, model)
            return []
        trainer = self._for_length(epochs)._informed()
        log = trainer.train(stage, model, self._schedule(epochs, rate, deadline), self._teacher())
        Refit(trainer, self.original).refresh_statistics(stage, model, len(log))
        return log

    def train_fake_quantized(self, stage: Stage, model: nn.Module, step: Step) -> None:
        """Validation would judge the model without its fake quantisation, so the last weights count."""
        wanted = _FAKE_QUANTIZED_SHARE * step.share * self.epochs
        epochs, deadline, _ = step.budget.for_fine_tuning(stage, wanted, step.later)
        say(f"Stage {stage.number}: training with fake quantisation")
        trainer = replace(self._unsharded()._informed(), keeps_best=False)
        schedule = self._schedule(epochs, _FAKE_QUANTIZED_RATE, deadline)
        trainer.train(stage, model, schedule, self._teacher(), kind="faking")

    def step_seconds(self, stage: Stage) -> tuple[float, float]:
        """Of the starting model, on a new batch and a known one. This teacher's weights may yet change."""
        return step_seconds(self.trainer, stage, self.original, self._schedule(1, 1), self._new_teacher())

    def _train_shifts(self, stage: Stage, model: nn.Module, step: Step) -> Training:
        epochs, deadline, _ = step.budget.for_stage(stage, 1, 0)
        graph = record_graph(model, self.trainer.feed.example())
        layers = shift_layers(model, graph)[-(self.shift_layers or 0) :]
        say(f"Stage {stage.number}: rounding {counted(len(layers), 'layer')} to powers of two")
        with trained_as_shifts(model, layers):
            log = self._unsharded().retrain(stage, model, epochs, 1, deadline) if epochs else []
            if not epochs:
                Refit(self.trainer, self.original).estimate_statistics(stage, model)
        return Training(len(log) / self.trainer.steps_per_epoch if deadline else epochs, log, tuple(layers))

    def _informed(self) -> Trainer:
        """The trainer, with what the starting model shows. Sharded training would have moved that away."""
        trainer = self.trainer
        task = self.probes.balanced_task if trainer.settings.distill else trainer.task
        mirrors = trainer.chooses_augment and self.probes.mirroring_is_harmless
        return replace(trainer, task=task, mirrors=mirrors, failure=self.baseline.judge())

    def _rate_for(self, model: nn.Module, before: Result, epochs: float) -> float:
        """A light cut gets a gentle rate. Fewer steps do less harm, and need to be larger to get as far."""
        recipe = self.trainer.task.recipe
        if recipe.least_rate == recipe.most_rate or self.trainer.settings.lr:
            return 1.0
        macs = record_graph(model, as_taken(model, self.trainer.feed.example())).macs
        depth = math.log(max(1, before.macs / max(1, macs)), _DEEP_CUT)
        boost = math.sqrt(max(1, _AMPLE_STEPS / max(1, epochs * self.trainer.steps_per_epoch)))
        return min(recipe.most_rate, min(1, max(recipe.least_rate, depth**2)) * boost)

    def _for_length(self, epochs: float) -> "Recovery":
        """An outside teacher's answers are kept for the augmented views, so those stay."""
        trainer = self.trainer
        is_brief = epochs <= trainer.task.recipe.plain_epochs and not trainer.outside
        return self._with(augment="none") if is_brief and trainer.chooses_augment else self

    def _schedule(self, epochs: float, share: float, deadline: Deadline | None = None) -> Schedule:
        given, recipe = self.trainer.settings, self.trainer.task.recipe
        optimizer = given.optimizer or recipe.optimizer
        rate = share * (given.lr or default_rate(optimizer, self.original, recipe.rate_share))
        shape = given.schedule, given.warmup, given.milestones
        return Schedule(epochs, optimizer, rate, given.weight_decay, *shape, given.adascale, deadline)

    def _unsharded(self) -> "Recovery":
        """Rounding hooks into the model's own weights, which a sharded copy does not have."""
        return self._with(parallel="ddp")

    def _with(self, **changes: object) -> "Recovery":
        settings = self.trainer.settings.model_copy(update=changes)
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
