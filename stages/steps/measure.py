"""Ending a stage: its quality, size and speed, saved with its weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from infoprune.forward.resizing import as_taken
from infoprune.language.notes import is_causal, round_as_stored
from infoprune.language.vocabulary import tokenizer_of
from infoprune.quantise.shift import BITS
from infoprune.runs.records import INT8_ALONE, Cut, Int8, Result, Shift, metric_key, removed_by
from infoprune.runs.tokenizers import tokenizer_files
from infoprune.structure.graph import record_graph

from ..console import count, say
from ..data.feed import Feed
from ..data.images.preprocessing import taken_by
from ..judge.evidence import EVIDENCE, evidence_of
from ..judge.scale import metric_figure
from ..store.stage import Stage
from ..tasks.evaluation import Baseline, Evaluation, Forward, evaluate
from ..tasks.task import Task
from .climb import Step
from .speed import Speed
from .start import Training


@dataclass(frozen=True)
class Measurement:
    task: Task
    feeds: dict[str, Feed]  # Under "val", then perhaps "test".
    baseline: Baseline
    speed: Speed
    max_drop: float | None

    def __call__(
        self, stage: Stage, model: nn.Module, plan: list[Cut], training: Training, step: Step | None
    ) -> Result:
        """With no `step`, it is stage 0."""
        stage.is_at("measuring")
        began = stage.overall.elapsed
        _flush_denormals(model)
        if is_causal(model):
            round_as_stored(model)
        clock = self.speed.clock
        feeds = {name: feed.at(taken_by(model, feed.preprocessing)) for name, feed in self.feeds.items()}
        graph = record_graph(model, as_taken(model, feeds["val"].example()))
        timed, int8 = self.speed(stage, model, feeds["val"], step), None
        if step and (file := timed.int8):
            measured = self.evaluated(stage, self.speed.forward(stage, model, file.content), feeds)
            in_float = by_key(self.evaluated(stage, model, feeds)) if plan else step.start.model_extra or {}
            facts = {name: getattr(file, name) for name in ("layers", "in_float", "divergence", "fine_tuned")}
            int8 = Int8(
                **facts,
                float_speedup=timed.float_speedup,
                **{f"float_{key}": each for key, each in in_float.items()},
            )
        else:
            measured = self.evaluated(stage, model, feeds)
        if is_reference := not (step or clock.teacher):
            self.baseline.evaluation = measured["val"]
        if not step and clock.backend.quantises:
            stage.timing(INT8_ALONE, clock.int8_alone)
        result = Result(
            stage=stage.number,
            removed=removed_by(plan),
            macs=graph.macs,
            params=graph.params,
            latency_ms=timed.timing.ms[-1],
            speedup=timed.timing.speedup,
            epochs=training.epochs,
            held=True,
            speedup_interval=timed.timing.interval,
            timing_noisy=timed.timing.is_noisy,
            phases=timed.timing.phases,
            int8=int8,
            shift=_shift_record(model, training.shifted),
            file=f"model.{clock.backend.suffix}" if timed.content else None,
            failure=None if is_reference else self.baseline.judge()(measured["val"]),
            **by_key(measured),
        )
        if not is_reference and self.max_drop is not None:
            lost = self.baseline.evaluation.quality.mean() - measured["val"].quality.mean()
            result = result.model_copy(
                update={"held": bool(lost <= self.max_drop + 1e-9) and not result.failure}
            )
        files = {"plan.json": plan, "layers.json": graph.macs_by_module} | self.answer_files(measured, feeds)
        files |= {result.file: timed.content} if result.file else {}
        if step and is_causal(model):
            files |= tokenizer_files(tokenizer_of(model))
        stage.finish(model, training.log, files, result, stage.overall.elapsed - began)
        size = f"{count(graph.macs)} MACs" + f", {result.speedup:.2f}× as fast" * (not is_reference)
        figure = metric_figure(result.val, self.task.in_points)
        say(f"Stage {stage.number}: validation {self.task.metric} {figure}, {size}")
        return result

    def answer_files(self, measured: dict[str, Evaluation], feeds: dict[str, Feed]) -> dict[str, Any]:
        split, reported = list(measured.items())[-1]
        files = {"quality.npy": reported.quality, EVIDENCE: evidence_of(measured, feeds)}
        return files | self.task.files(reported.answers, feeds[split].targets)

    def evaluated(
        self, stage: Stage, model: nn.Module | Forward, feeds: dict[str, Feed]
    ) -> dict[str, Evaluation]:
        return {
            name: evaluate(model, self.task, feed, stage.workers, f"Measuring {name} {self.task.metric}")
            for name, feed in feeds.items()
        }


def by_key(measured: dict[str, Evaluation]) -> dict[str, Any]:
    return {
        metric_key(split, name): measured[split].metrics[name] if split in measured else None
        for name in measured["val"].metrics
        for split in ("val", "test")
    }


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
