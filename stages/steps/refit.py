"""Recovery with no gradient step, and fresh BatchNorm statistics after few."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from infoprune.forward.copying import copied
from infoprune.forward.frozen import Frozen, chunk_size, to_default_layout, to_fastest_layout
from infoprune.forward.inputs import Inputs, in_layout
from infoprune.forward.modes import batch_norms
from infoprune.moves.ridge import reestimate_batch_norm, refit
from infoprune.structure.discovery import analyse

from ..console import progress, say
from ..store.stage import Stage
from ..tasks.evaluation import evaluate
from ..training.trainer import Trainer
from ..workers.seeds import Draw, generator

_STALE_SHARE = 0.05
_PIXELS = 2048 * 32 * 32


@dataclass(frozen=True)
class Refit:
    trainer: Trainer
    original: nn.Module

    def __call__(self, stage: Stage, model: nn.Module) -> None:
        """Every worker does the same work, so that none waits for another past the time-out."""
        example = self.trainer.feed.example()
        teacher = Frozen(self.original, self.trainer.structure.graph, example).model
        batches = self._sample(stage, to_fastest_layout(model, example))
        structure = analyse(model, example)
        reestimate_batch_norm(model, batches)
        with progress(f"Stage {stage.number}: refitting", len(structure.branches) + 1, "unit") as bar:
            for _ in refit(model, structure, teacher, self.trainer.structure, batches):
                stage.workers.stop_if_asked()
                bar.update()
        to_default_layout(model)
        stage.workers.copy_from_first(model)

    def estimate_statistics(self, stage: Stage, model: nn.Module) -> None:
        reestimate_batch_norm(model, self._sample(stage, torch.contiguous_format))
        stage.workers.copy_from_first(model)

    def refresh_statistics(self, stage: Stage, model: nn.Module, steps: int) -> None:
        """After few steps, BatchNorm's running statistics are still partly the uncut model's."""
        if all((1 - (norm.momentum or 1)) ** steps <= _STALE_SHARE for norm in batch_norms(model)):
            return
        trainer, fresh = self.trainer, copied(model)
        self.estimate_statistics(stage, fresh)
        old, new = (
            evaluate(each, trainer.task, trainer.val, stage.workers, "Validating") for each in (model, fresh)
        )
        is_better = new.metric - old.metric > 2 * old.standard_error or trainer.failure(old)
        if is_better and not trainer.failure(new):
            say(f"Stage {stage.number}: BatchNorm's statistics lagged, and are estimated anew")
            model.load_state_dict(fresh.state_dict())

    def _sample(self, stage: Stage, layout: torch.memory_format) -> list[Inputs]:
        feed = self.trainer.feed
        count = max(256, _PIXELS // math.prod(feed.image_size or (32, 32)))
        chosen = generator(self.trainer.seed, Draw.REFIT, stage.number).permutation(len(feed))[:count]
        chosen = chosen[feed.by_length(chosen)]
        # BatchNorm's statistics depend on the batch size, so the thread count must not set it.
        size = max(32, chunk_size(self.trainer.structure.graph, feed.device, threads=1))
        return [
            in_layout(feed.batch(part)[0], layout)
            for part in np.array_split(chosen, max(1, len(chosen) // size))
        ]
