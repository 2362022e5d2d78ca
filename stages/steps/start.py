"""Stage 0: giving the starting model its weights."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import nn

from infoprune.errors import counted
from infoprune.runs.records import LogRow, Origin

from ..console import say
from ..pacing.budget import Allowance, Budget
from ..store.stage import Stage
from ..training.head import fit_head
from ..training.optimizers import Schedule, default_rate
from ..training.probes import Probes
from ..training.trainer import Trainer

_SCRATCH_EPOCHS = 30.0
_RATE = {"scratch": 2.0, "new head": 0.5, "trained": 0.5}  # Relative to retraining's, if the recipe has none.
_EXPECTED_LENGTH = 2  # Until validation stops improving, in times the fewest epochs.
_MIRRORS = "mirrors"


class Training(NamedTuple):
    epochs: float
    log: list[LogRow]
    shifted: tuple[str, ...] = ()  # The layers whose weights it left as powers of two.


def starting_epochs(trainer: Trainer, origin: Origin) -> float:
    learns = origin == "new head" or trainer.outside is not None
    usual = _SCRATCH_EPOCHS if origin == "scratch" else trainer.task.recipe.new_head_epochs * learns
    return float(usual if trainer.settings.train_epochs is None else trainer.settings.train_epochs)


@dataclass(frozen=True)
class FirstTraining:
    trainer: Trainer
    origin: Origin
    epochs: float

    @property
    def expected_epochs(self) -> float:
        return self.epochs * (_EXPECTED_LENGTH if self.trainer.settings.train_epochs is None else 1)

    def __call__(self, stage: Stage, model: nn.Module, budget: Budget) -> Training:
        trainer, recipe = self.trainer, self.trainer.task.recipe
        if self.origin == "new head" and not stage.checkpoints("training").latest():
            say("Stage 0: the model gets a new head")
            graph, steps = trainer.structure.graph, self.epochs * trainer.steps_per_epoch
            fit_head(model, graph, trainer.feed, trainer.seed, stage.workers, steps=steps)
        if not self.epochs:
            return Training(0, [])
        work = "training from scratch" if self.origin == "scratch" else "fine-tuning"
        mirrors, is_open = self._mirrors(stage, model), trainer.settings.train_epochs is None
        epochs, deadline, _ = budget.for_start(stage, self.epochs) if is_open else Allowance(self.epochs)
        length = "until validation stops improving" if is_open else f"for {counted(epochs, 'epoch')}"
        say(f"Stage 0: {work} {length} (--train-epochs)")
        rate = default_rate(recipe.optimizer, model, recipe.rate_share) * (
            1 if recipe.rate_share else _RATE[self.origin]
        )
        rate = trainer.settings.train_lr or rate
        schedule = Schedule(epochs, recipe.optimizer, rate, deadline=deadline, until_plateau=is_open)
        log = replace(trainer, mirrors=mirrors).train(stage, model, schedule)
        return Training(len(log) / trainer.steps_per_epoch if is_open else epochs, log)

    def _mirrors(self, stage: Stage, model: nn.Module) -> bool:
        """Stored, since a resumed run no longer has the weights that were asked. Random ones know nothing."""
        trainer = self.trainer
        if self.origin == "scratch" or not trainer.chooses_augment:
            return False
        probes = Probes(model, trainer.task, trainer.feed, trainer.seed, stage.workers)
        found = _MIRRORS not in stage.manifest().timings and probes.mirroring_is_harmless
        return bool(stage.timing(_MIRRORS, lambda: float(found)))
