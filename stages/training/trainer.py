"""What all of a run's trainings share: the data, the task and the settings."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from infoprune.forward.frozen import to_default_layout, to_fastest_layout
from infoprune.forward.inputs import Inputs
from infoprune.forward.padding import Padded
from infoprune.forward.whole import dense_part
from infoprune.runs.records import LogRow
from infoprune.structure.branches import Structure

from ..data.feed import Feed
from ..data.texts.swaps import Swaps
from ..data.texts.tokens import Tokens
from ..store.stage import Stage
from ..tasks.evaluation import Evaluation, evaluate
from ..tasks.own import OwnTask
from ..tasks.task import Task
from ..workers.group import Workers
from ..workers.parallel import Parallel, spread
from .adascale import Gain
from .batches import Batches, TextBatches
from .config import USUAL_BATCH_SIZE, TrainingConfig
from .distill import Teacher
from .loop import Loop, Stream
from .optimizers import Schedule, scale_rate
from .outside import OutsideTeacher, Taught, on_grid_of
from .own_step import LoaderBatches, OwnStepper
from .step import Stepper, autocast_type, cpu_has_bf16

# An outside teacher is slow, so it sees so many views of the images, or epochs of them, and then they repeat.
_TAUGHT_VIEWS, _TAUGHT_EPOCHS, _SETTLED_EPOCHS = 24_000, 8, 2


@dataclass(frozen=True)
class Trainer:
    settings: TrainingConfig
    seed: int
    task: Task
    feed: Feed
    val: Feed
    keeps_best: bool  # The best epoch on `val`, rather than the last.
    structure: Structure  # Of the starting model.
    mirrors: bool = False  # Under `--augment auto`.
    failure: Callable[[Evaluation], str | None] = lambda _: None  # An epoch that has one is not kept.
    outside: OutsideTeacher | None = None  # Its outputs are learnt in place of the starting model's.

    @property
    def chooses_augment(self) -> bool:
        """Ready tensors have been through the user's own transforms."""
        return (
            self.settings.augment == "auto" and self.task.augments and not self.feed.split.samples.normalised
        )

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
        schedule: Schedule,
        teacher: Teacher | None = None,
        kind: str = "training",
    ) -> list[LogRow]:
        """Train `model` in place. Its checkpoints are of this `kind`."""
        workers, batches, checkpoints = stage.workers, self.batches(stage.number), stage.checkpoints(kind)
        steps = max(1, round(schedule.epochs * batches.per_epoch))
        zooms = "zoom" in batches.augment
        batches = replace(batches, blends=zooms and bool(teacher or self.outside))
        if teacher and self._swaps:
            batches, teacher.room = replace(batches, augment="swap"), 0  # No text will come twice.
        saved = checkpoints.latest()

        def validate() -> Evaluation:
            workers.copy_from_first(model)
            return evaluate(model, self.task, self.val, workers, "Validating", brief=True)

        def may_keep(found: Evaluation) -> bool:
            return self.keeps_best and not self.failure(found)

        with self.stepping(model, schedule, teacher, workers) as (stepper, layout):
            stream = self.stream(batches, workers, layout)
            plain = replace(batches, settles_at=0, cycle=min(batches.cycle, _SETTLED_EPOCHS))
            settled = self.stream(plain, workers, layout) if zooms else None
            loop = Loop(
                self.settings,
                self.seed,
                stage,
                checkpoints,
                stepper,
                validate,
                may_keep,
                self.task.recipe.lead_of_best,
            )
            log = loop.run(model, schedule, steps, batches.per_epoch, stream, settled, saved)
        to_default_layout(model.eval())
        return log

    @contextmanager
    def stepping(
        self, model: nn.Module, schedule: Schedule, teacher: Teacher | None, workers: Workers
    ) -> Iterator[tuple[Stepper, torch.memory_format]]:
        """Also the layout that the model's images should have."""
        # Shards are cut from contiguous weights.
        is_plain = self.shards or (
            isinstance(self.task, OwnTask) and self.task.layout == torch.contiguous_format
        )
        layout = torch.contiguous_format if is_plain else to_fastest_layout(model, self.feed.example())
        # Dropout would only blur a match to the teacher.
        model.train(not (self.reads_texts and (teacher or not self.task.bears_dropout)))
        for each in () if self.task.bears_dropout else model.modules():
            each.training &= not isinstance(each, nn.Dropout)
        with (
            _left_as_they_are(self._fixed(model)),
            closing(self._spread(model, teacher, workers)) as parallel,
        ):
            optimizers = schedule.optimizers(parallel.model, head := self.structure.graph.head)
            if head and (scale := self.task.output_scale) != 1:
                scale_rate(optimizers, parallel.model.get_submodule(head), scale)
            stepper = self._stepper(parallel, optimizers, self.task, teacher, workers, self._precision)
            if teacher and stepper.autocast and self.reads_texts and not (self.shards or self.feed.walk):
                teacher.round_weights(stepper.autocast)
            if not schedule.adascale:
                yield stepper, layout
                return
            passes = self.batches(0).passes(workers.count, self.settings.accumulate)
            with closing(Gain(parallel.model, passes, workers)) as stepper.gain:
                yield stepper, layout

    def stream(self, batches: Batches, workers: Workers, layout: torch.memory_format) -> Stream:
        if isinstance(batches, LoaderBatches) and self.feed.walk:
            return batches.stream(self.feed.walk, workers)
        parts = batches.parts(workers.rank, workers.count, self.settings.accumulate, even=self.shards)
        positions: list[np.ndarray] = [each for each, _ in parts]
        reader = self.feed.with_margin if "zoom" in batches.augment else None

        def of(steps: range) -> Iterator[tuple[Inputs, Any]]:
            return self.feed.batches(batches.orders(steps, positions), layout, reader)

        def swapped(steps: range) -> Iterator[tuple[Inputs, Any]]:
            assert self._swaps
            for order, (inputs, labels) in zip(batches.orders(steps, positions), of(steps), strict=True):
                yield self._swaps(cast(Padded, inputs), labels, order.positions, order.key)

        def taught(steps: range) -> Iterator[tuple[Inputs, Any]]:
            assert self.outside
            feed, autocast = self._teachers_feed, autocast_type(self._precision, workers.device)
            for order, (inputs, labels) in zip(batches.orders(steps, positions), of(steps), strict=True):
                yield (
                    inputs,
                    Taught(labels, self.outside.output(feed, on_grid_of(feed, self.feed, order), autocast)),
                )

        source = taught if self.outside else swapped if batches.augment == "swap" else of
        return Stream(source, [share for _, share in parts])

    def batches(self, stage: int) -> Batches:
        feed, size = self.feed, min(self.settings.batch_size or self._usual_batch_size, len(self.feed))
        if feed.walk:
            passes = feed.walk.workers * self.settings.accumulate
            return LoaderBatches(len(feed.walk), passes, "none", None, self.seed, stage)
        if self.reads_texts:
            return TextBatches(len(feed), size, "none", None, self.seed, stage, lengths=feed.lengths)
        augment: str = "none" if self.settings.augment == "auto" else self.settings.augment
        if self.chooses_augment:
            augment = self.task.recipe.augment + "-flip" * self.mirrors
        cycle = max(_TAUGHT_EPOCHS, round(_TAUGHT_VIEWS / len(feed))) if self.outside else 0
        return Batches(len(feed), size, augment, feed.image_size, self.seed, stage, cycle=cycle)

    @property
    def _usual_batch_size(self) -> int:
        return USUAL_BATCH_SIZE

    @property
    def _stepper(self) -> Callable[..., Stepper]:
        return partial(OwnStepper, self.structure) if self.feed.walk else Stepper

    def _blocks(self, model: nn.Module) -> set[str]:
        """The modules that are sharded one by one."""
        return {branch.owner.path for branch in self.structure.branches.values()}

    @cached_property
    def _teachers_feed(self) -> Feed:
        assert self.outside
        return self.outside.feed_for(self.feed)

    @cached_property
    def _swaps(self) -> Swaps | None:
        samples, is_wanted = self.feed.split.samples, self.task.swaps and self.settings.augment == "auto"
        return Swaps(samples) if is_wanted and isinstance(samples, Tokens) else None

    @property
    def _precision(self) -> str:
        if self.feed.walk and self.settings.precision == "auto":
            return "fp32"  # Nothing is known of what the user's loss can bear.
        gains = self.task.recipe.bf16_on_cpu and self.feed.device.type == "cpu" and cpu_has_bf16()
        return "bf16" if gains and self.settings.precision == "auto" else self.settings.precision

    def _fixed(self, model: nn.Module) -> list[nn.Module]:
        """Word tables, as the words that training lacks would fall behind; and all past a dense part."""
        tables = [each for each in model.modules() if self.reads_texts and isinstance(each, nn.Embedding)]
        dense = tuple(f"{path}." for path in part.calls) if (part := dense_part(model)) else ("",)
        outside = (each for path, each in model.named_modules() if not f"{path}.".startswith(dense))
        return [*tables, *(each for each in outside if not list(each.children()) and each.state_dict())]

    def _spread(self, model: nn.Module, teacher: Teacher | None, workers: Workers) -> Parallel:
        entry = self.task.entry(model, self.structure.graph.squashed)
        if not self.shards or workers.count == 1:
            return spread(entry, workers)
        from ..workers.sharding import Sharded  # Slow to import.

        parallel = Sharded(entry, self._blocks(model), workers)
        if teacher:
            parallel.shard_too(teacher.in_lockstep(), teacher.original)
        return parallel


@contextmanager
def _left_as_they_are(modules: list[nn.Module]) -> Iterator[None]:
    for module in modules:
        module.requires_grad_(False).eval()
    try:
        yield
    finally:
        for module in modules:
            module.requires_grad_(True)
