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
_MIRRORS = "mirrors"


class Training(NamedTuple):
    epochs: float
    log: list[LogRow]
    shifted: tuple[str, ...] = ()  # The layers whose weights it left as powers of two.


def starting_epochs(trainer: Trainer, origin: Origin) -> float:
    usual = {"scratch": _SCRATCH_EPOCHS, "new head": trainer.task.recipe.new_head_epochs, "trained": 0}[
        origin
    ]
    return float(usual if trainer.settings.train_epochs is None else trainer.settings.train_epochs)


@dataclass(frozen=True)
class FirstTraining:
    trainer: Trainer
    origin: Origin
    epochs: float

    def __call__(self, stage: Stage, model: nn.Module, budget: Budget) -> Training:
        trainer, recipe = self.trainer, self.trainer.task.recipe
        if self.origin == "new head" and not stage.checkpoints("training").latest():
            say("Stage 0: the model gets a new head")
            graph, is_final = trainer.structure.graph, not self.epochs
            fit_head(model, graph, trainer.feed, trainer.seed, stage.workers, is_final=is_final)
        if not self.epochs:
            return Training(0, [])
        work = "training from scratch" if self.origin == "scratch" else "fine-tuning"
        mirrors, is_given = self._mirrors(stage, model), trainer.settings.train_epochs is not None
        epochs, deadline, _ = Allowance(self.epochs) if is_given else budget.for_start(stage, self.epochs)
        say(f"Stage 0: {work} for {'up to ' * bool(deadline)}{counted(epochs, 'epoch')} (--train-epochs)")
        rate = default_rate(recipe.optimizer, model, recipe.rate_share) * (
            1 if recipe.rate_share else _RATE[self.origin]
        )
        schedule = Schedule(epochs, recipe.optimizer, trainer.settings.train_lr or rate, deadline=deadline)
        log = replace(trainer, mirrors=mirrors).train(stage, model, schedule)
        return Training(len(log) / trainer.steps_per_epoch if deadline else epochs, log)

    def _mirrors(self, stage: Stage, model: nn.Module) -> bool:
        """Stored, since a resumed run no longer has the weights that were asked. Random ones know nothing."""
        trainer = self.trainer
        if self.origin == "scratch" or not trainer.chooses_augment:
            return False
        probes = Probes(model, trainer.task, trainer.feed, trainer.seed, stage.workers)
        found = _MIRRORS not in stage.manifest().timings and probes.mirroring_is_harmless
        return bool(stage.timing(_MIRRORS, lambda: float(found)))
