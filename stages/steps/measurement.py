"""Ending a stage: its accuracy, size and latency, saved with its weights."""

from dataclasses import dataclass

import numpy as np
from torch import nn

from infoprune.saved.records import Result
from infoprune.structure.graph import record_graph

from ..console import count, say
from ..data.feed import Feed
from ..store.stage import Stage
from ..tasks import Task
from ..tasks.evaluation import evaluate
from .recovery import Training
from .target import Target

TIMING_SECONDS = 0.5  # Four times that if a target rests on it.


@dataclass(frozen=True)
class Measurement:
    task: Task
    feeds: dict[str, Feed]  # Under "val", then perhaps "test".
    original: nn.Module
    target: Target
    max_drop: float | None

    def __call__(
        self, stage: Stage, model: nn.Module, removed: list[str], training: Training, earlier: list[Result]
    ) -> Result:
        measured = {
            name: evaluate(model, self.task, feed, stage.workers, f"Stage {stage.number}: {name} accuracy")
            for name, feed in self.feeds.items()
        }
        val, reported, example = measured["val"].metric, list(measured)[-1], self.feeds["val"].example()
        models = [self.original, model] if earlier else [model]
        seconds = TIMING_SECONDS * (4 if self.target.kind == "speedup" else 1)
        timing = stage.workers.on_first(lambda: self.target.clock.time(models, example, seconds))
        graph = record_graph(model, example)
        result = Result(
            stage=stage.number,
            removed=removed,
            macs=graph.macs,
            params=graph.params,
            val_top1=val,
            test_top1=measured["test"].metric if "test" in measured else None,
            latency_ms=timing.ms[-1],
            speedup=timing.speedup,
            epochs=training.epochs,
            held=not earlier or self.max_drop is None or val >= earlier[0].val_top1 - self.max_drop - 1e-9,
        )
        predictions = np.stack([self.feeds[reported].labels, measured[reported].answers[:, 0]], 1)
        stage.finish(model, training.log, predictions, result, self.target.ends_with(result))
        say(f"Stage {stage.number}: validation {self.task.metric_name} {val:.2f}, {count(graph.macs)} MACs")
        return result
