"""Ending a stage: its accuracy, size and latency, saved with its weights."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from infoprune.forward.inputs import Inputs
from infoprune.forward.resizing import as_taken
from infoprune.quantise.shift import BITS
from infoprune.runtimes.timing import Served, Timing
from infoprune.saved.files import checksum
from infoprune.saved.records import INT8_ALONE, Cut, Int8, Result, Shift, removed_by
from infoprune.structure.graph import record_graph

from ..console import count, say
from ..data.feed import Feed
from ..data.images.preprocessing import taken_by
from ..store.stage import Stage
from ..tasks import Task
from ..tasks.evaluation import Evaluation, evaluate, evaluate_file
from .changes import changed_samples
from .quantisation import Quantisation, SpeedLimits
from .recovery import Training
from .target import Target

TIMING_SECONDS = 0.5  # Four times that if a target rests on it.
_NEAR_MISS = 1.1  # It is timed anew, for longer, since it would cost another cut.
_LEAST_INT8_GAIN = 1.02


@dataclass(frozen=True)
class Measurement:
    task: Task
    feeds: dict[str, Feed]  # Under "val", then perhaps "test".
    target: Target
    max_drop: float | None
    guards_noise: bool  # Whether the steadier metric must hold too.
    quantise: Quantisation | None
    ends_in_shifts: bool  # Whether a stage for that follows the last cut.

    def __call__(
        self, stage: Stage, model: nn.Module, plan: list[Cut], training: Training, earlier: list[Result]
    ) -> Result:
        stage.is_at("measurement")
        _flush_denormals(model)
        workers, title = stage.workers, f"Stage {stage.number}"
        feeds = {name: feed.at(taken_by(model, feed.preprocessing)) for name, feed in self.feeds.items()}
        graph = record_graph(model, as_taken(model, feeds["val"].example()))
        files: dict[str, Any] = {"plan.json": plan, "layers.json": graph.macs_by_module}
        int8 = None
        if self.quantise and earlier:
            same = None if plan else earlier[0]
            files["model.onnx"], timing, measured, int8 = self._quantised(stage, model, feeds, earlier, same)
        else:
            measured = self._evaluated(stage, model, feeds)
            clock, example = self.target.stopwatch.clock, self.target.stopwatch.example
            timing = workers.on_first(lambda: self._timing(clock.serve(model, example) if earlier else None))
        result = Result(
            stage=stage.number,
            removed=removed_by(plan),
            macs=graph.macs,
            params=graph.params,
            val_top1=measured["val"].metric,
            test_top1=measured["test"].metric if "test" in measured else None,
            latency_ms=timing.ms[-1],
            speedup=timing.speedup,
            epochs=training.epochs,
            held=True,
            speedup_interval=timing.interval,
            timing_noisy=timing.is_noisy,
            val_steady=self.task.steady_metric(measured["val"].answers, feeds["val"].labels),
            int8=int8,
            shift=_shift_record(model, training.shifted),
        )
        result = replace(result, held=not earlier or self._holds(result, earlier[0]))
        reported = list(measured)[-1]
        files |= self.task.files(measured[reported].answers, feeds[reported].labels)
        if earlier and "predictions.npy" in files:
            before = replace(stage, number=0).array("predictions.npy")
            files["changed.json"] = changed_samples(feeds[reported], before, files["predictions.npy"])
        if not earlier and self.target.stopwatch.clock.runtime == "onnx":
            stage.timing(INT8_ALONE, self.target.stopwatch.int8_alone)
        is_last = bool(result.shift) if self.ends_in_shifts else self.target.ends_with([*earlier, result])
        stage.finish(model, training.log, files, result, is_last)
        say(f"{title}: validation {self.task.metric_name} {result.val_top1:.2f}, {count(graph.macs)} MACs")
        return result

    def _evaluated(self, stage: Stage, model: nn.Module, feeds: dict[str, Feed]) -> dict[str, Evaluation]:
        title, metric = f"Stage {stage.number}", self.task.metric_name
        return {
            name: evaluate(model, self.task, feed, stage.workers, f"{title}: {name} {metric}")
            for name, feed in feeds.items()
        }

    def _holds(self, result: Result, start: Result) -> bool:
        if self.max_drop is None:
            return True
        steady = (start.val_steady or 0) - (result.val_steady or 0) if self.guards_noise else 0
        return max(start.val_top1 - result.val_top1, steady) <= self.max_drop + 1e-9

    def _timing(self, served: Served | None) -> Timing:
        """None stands for the starting model."""
        target, stopwatch = self.target, self.target.stopwatch
        if served is None:
            return stopwatch.clock.time_served([stopwatch.start], TIMING_SECONDS)
        if target.kind != "speedup":
            return stopwatch.against_start(served, TIMING_SECONDS)
        timing = stopwatch.against_start(served, 4 * TIMING_SECONDS)
        if timing.speedup < target.amount < _NEAR_MISS * timing.speedup:
            return stopwatch.against_start(served, 20 * TIMING_SECONDS)
        return timing

    def _speed_limits(self, stage: Stage, inputs: Inputs, earlier: list[Result]) -> SpeedLimits:
        def speedup_of(content: bytes) -> float:
            key = f"{self.target.stopwatch.conditions} as {checksum(content)[:16]}"
            return stage.timing(key, lambda: self._timing(Served(content, inputs)).speedup)

        is_set = self.target.kind == "speedup" and math.isfinite(self.target.amount)
        return SpeedLimits(
            speedup_of, self.target.amount if is_set else 0, self.target.least_speedup(earlier)
        )

    def _quantised(
        self,
        stage: Stage,
        model: nn.Module,
        feeds: dict[str, Feed],
        earlier: list[Result],
        same: Result | None,
    ) -> tuple[bytes, Timing, dict[str, Evaluation], Int8 | None]:
        """The file to serve, and its figures. It stays in float where int8 is no faster.

        `same` is an earlier stage that measured these very weights.
        """
        assert self.quantise
        workers, inputs = stage.workers, self.target.stopwatch.clock.batch_like(feeds["val"].example())
        content, file = self.quantise(stage, model, feeds["val"], self._speed_limits(stage, inputs, earlier))
        before, after = workers.on_first(
            lambda: [self._timing(Served(each, inputs)) for each in (content, file.content)]
        )
        if not file.layers or after.speedup < _LEAST_INT8_GAIN * before.speedup:
            say(f"Stage {stage.number}: int8 is no faster here, so float is kept")
            return content, before, self._evaluated(stage, model, feeds), None
        measured = {
            name: evaluate_file(
                file.content,
                self.quantise.squashed,
                self.task,
                feed,
                workers,
                f"Stage {stage.number}: int8 {name} {self.task.metric_name}",
            )
            for name, feed in feeds.items()
        }
        if same:
            val, test = same.val_top1, same.test_top1
        else:
            in_float = self._evaluated(stage, model, feeds)
            val, test = in_float["val"].metric, in_float["test"].metric if "test" in feeds else None
        record = Int8(file.layers, file.in_float, file.divergence, file.fine_tuned, val, test, before.speedup)
        return file.content, after, measured, record


def _shift_record(model: nn.Module, layers: tuple[str, ...]) -> Shift | None:
    rounded = sum(model.get_parameter(f"{path}.weight").numel() for path in layers)
    share = rounded / sum(each.numel() for each in model.parameters())
    return Shift(list(layers), BITS, BITS * share + 32 * (1 - share)) if layers else None


@torch.no_grad()
def _flush_denormals(model: nn.Module) -> None:
    """They count for nothing, and slow some processors many times over."""
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.masked_fill_((tensor != 0) & (tensor.abs() < torch.finfo(tensor.dtype).tiny), 0)
