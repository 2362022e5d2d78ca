"""What all of a run's trainings share: the data, the task and the settings."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from infoprune.forward.frozen import to_default_layout, to_fastest_layout
from infoprune.forward.logits import Logits
from infoprune.saved.records import LogRow
from infoprune.structure.branches import Structure

from ..config.settings import TrainingSettings
from ..data.feed import Feed
from ..store.stage import Stage
from ..tasks import Task
from ..tasks.evaluation import evaluate
from ..workers.group import Workers
from ..workers.parallel import Parallel, spread
from .adascale import Gain
from .batches import Batches, TextBatches, resolve_augment
from .distill import Teacher
from .loop import Loop, Stream
from .recipe import Recipe
from .step import Stepper

_SETTLES_AFTER = 0.8  # Of the steps.


@dataclass(frozen=True)
class Trainer:
    settings: TrainingSettings
    seed: int
    task: Task
    feed: Feed
    val: Feed
    keeps_best: bool  # The best epoch on `val`, rather than the last.
    structure: Structure  # Of the starting model.
    photos: bool  # Whether the images get the recipe for photos.

    @property
    def reads_texts(self) -> bool:
        return self.feed.lengths is not None

    @property
    def shards(self) -> bool:
        return self.settings.parallel == "fsdp"

    @property
    def steps_per_epoch(self) -> int:
        return self.batches(0).per_epoch

    def train(
        self,
        stage: Stage,
        model: nn.Module,
        recipe: Recipe,
        teacher: Teacher | None = None,
        prepare: Callable[[], None] | None = None,
        kind: str = "training",
    ) -> list[LogRow]:
        """Train `model` in place. `prepare` runs first, unless a checkpoint of this `kind` follows it."""
        workers, batches, checkpoints = stage.workers, self.batches(stage.number), stage.checkpoints(kind)
        steps = max(1, round(recipe.epochs * batches.per_epoch))
        if "zoom" in batches.augment:
            batches = replace(batches, blends=bool(teacher), settles_at=round(_SETTLES_AFTER * steps))
        saved = checkpoints.latest()
        if prepare and not saved:
            prepare()

        def validate() -> float:
            workers.copy_from_first(model)
            return evaluate(model, self.task, self.val, workers, "Validating").metric

        with self.stepping(model, recipe, teacher, workers) as (stepper, layout):
            stream = self.stream(batches, workers, layout)
            loop = Loop(
                self.settings, self.seed, stage, checkpoints, stepper, validate, self.keeps_best, self._noise
            )
            log = loop.run(model, recipe, steps, batches.per_epoch, stream, saved)
        to_default_layout(model.eval())
        return log

    @contextmanager
    def stepping(
        self, model: nn.Module, recipe: Recipe, teacher: Teacher | None, workers: Workers
    ) -> Iterator[tuple[Stepper, torch.memory_format]]:
        """Also the layout that the model's images should have."""
        # Shards are cut from contiguous weights.
        layout = torch.contiguous_format if self.shards else to_fastest_layout(model, self.feed.example())
        model.train(not (teacher and self.reads_texts))  # Dropout would only blur a match to the teacher.
        with (
            _without_word_tables(model, self.reads_texts),
            closing(self._spread(model, teacher, workers)) as parallel,
        ):
            optimizers = recipe.optimizers(parallel.model, self.structure.graph.head)
            stepper = Stepper(parallel, optimizers, self.task, teacher, workers, self.settings.precision)
            if not recipe.adascale:
                yield stepper, layout
                return
            passes = self.batches(0).passes(workers.count, self.settings.accumulate)
            with closing(Gain(parallel.model, passes, workers)) as stepper.gain:
                yield stepper, layout

    def stream(self, batches: Batches, workers: Workers, layout: torch.memory_format) -> Stream:
        parts = batches.parts(workers.rank, workers.count, self.settings.accumulate, even=self.shards)
        positions: list[np.ndarray] = [each for each, _ in parts]
        reader = self.feed.roomy if "zoom" in batches.augment else None
        return Stream(
            lambda steps: self.feed.batches(batches.orders(steps, positions), layout, reader),
            [share for _, share in parts],
        )

    def batches(self, stage: int) -> Batches:
        feed, size = self.feed, min(self.settings.batch_size, len(self.feed))
        if self.reads_texts:
            return TextBatches(len(feed), size, "none", None, self.seed, stage, lengths=feed.lengths)
        ready = feed.split.samples.normalised
        augment = resolve_augment(self.settings.augment, self.task.classes, ready, self.photos)
        return Batches(len(feed), size, augment, feed.image_size, self.seed, stage)

    def _noise(self, metric: float) -> float:
        """Two standard errors. The best of many epochs is mostly the luckiest, and not yet annealed."""
        is_heeded = self.photos or self.reads_texts
        return 2 * math.sqrt(metric * (100 - metric) / len(self.val)) if is_heeded else 0

    def _spread(self, model: nn.Module, teacher: Teacher | None, workers: Workers) -> Parallel:
        entry = Logits(model, self.structure.graph.squashed)
        if not self.shards or workers.count == 1:
            return spread(entry, workers)
        from ..workers.sharding import Sharded  # Slow to import.

        blocks = {branch.owner.path for branch in self.structure.branches.values()}
        parallel = Sharded(entry, blocks, workers)
        if teacher:
            parallel.shard_too(teacher.in_lockstep(), teacher.original)
        return parallel


@contextmanager
def _without_word_tables(model: nn.Module, reads_texts: bool) -> Iterator[None]:
    """Words that the training texts lack would be left behind by the others."""
    tables = [each for each in model.modules() if reads_texts and isinstance(each, nn.Embedding)]
    for table in tables:
        table.requires_grad_(False)
    try:
        yield
    finally:
        for table in tables:
            table.requires_grad_(True)
