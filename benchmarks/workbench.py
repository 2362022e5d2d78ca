"""The product's steps one by one, for baselines that need its training, timing or evaluation."""

import copy
from typing import Any

import torch
from common import scratch
from torch import nn

from infoprune.forward.logits import Logits
from infoprune.stages.config.parsing import make_config
from infoprune.stages.setup.assembly import assemble
from infoprune.stages.store.stage import Stage
from infoprune.stages.tasks.evaluation import Forward, evaluate
from infoprune.stages.training.distill import Teacher
from infoprune.stages.training.optimizers import Schedule
from infoprune.stages.workers.group import Workers


class Workbench:
    """A run's first stage in a scratch folder. `settings` and `objects` are what `assemble` takes."""

    def __init__(
        self, settings: dict[str, Any], workers: Workers | None = None, objects: dict[str, Any] | None = None
    ) -> None:
        self.workers = workers or Workers(torch.device("cpu"))
        assembled = assemble(make_config(settings | {"out": scratch()}), objects or {}, self.workers)
        self.method, self.stage = assembled.method, Stage(1, assembled.folder, self.workers)
        self.original, self.clock = self.method.original, self.method.clock
        self.example, self.trainer = self.clock.example, self.method.recover.trainer

    def teacher(self) -> Teacher:
        return Teacher(self.original, self.trainer.structure, self.example, self.trainer.task)

    def plain_teacher(self) -> Teacher:
        """Make the baseline: a channels-last copy that takes the whole batch, with nothing folded."""
        teacher = self.teacher()
        teacher.model = copy.deepcopy(self.original).to(memory_format=torch.channels_last)
        teacher.logits.model = teacher.model
        teacher.chunk = self.trainer.settings.batch_size
        return teacher

    def train(self, model: nn.Module, optimizer: str, teacher: Teacher | None, steps: int) -> None:
        """Run the whole training loop, with its set-up and its closing checkpoint."""
        self.workers.on_first(lambda: self.stage.folder.drop_progress(self.stage.number))
        schedule = Schedule(steps / self.trainer.steps_per_epoch, optimizer, 0.001)
        self.trainer.train(self.stage, model, schedule, teacher)

    def metric(self, model: nn.Module | bytes, split: str) -> float:
        """Evaluate a model, or an exported file. That takes one sample at a time, as it is timed."""
        task, feed = self.trainer.task, self.method.measure.feeds[split]
        if not isinstance(model, bytes):
            return evaluate(model, task, feed, self.workers, split).metric
        forward = Forward.of_file(self.clock.backend, model, Logits(self.original, task.graph.squashed))
        return evaluate(forward._replace(chunk=1), task, feed, self.workers, split).metric

    def speedup(self, model: nn.Module | bytes, seconds: float = 1) -> float:
        """Time a model, or a file that takes the same input, in turns with the starting model."""
        served = (
            self.clock.start._replace(content=model) if isinstance(model, bytes) else self.clock.serve(model)
        )
        return self.clock.against_reference(served, seconds).speedup
