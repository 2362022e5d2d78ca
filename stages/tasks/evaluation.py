"""Passes over a split, with each sample counted once however many workers share it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn

from infoprune.backends.backend import Backend
from infoprune.errors import RunError
from infoprune.forward.frozen import Frozen, with_room
from infoprune.forward.inputs import Inputs, chunks, first_tensor, in_layout, map_tensors
from infoprune.forward.kernels import FastLinear
from infoprune.forward.logits import Logits
from infoprune.forward.outputs import joined
from infoprune.forward.padding import mask_of, pooled
from infoprune.runs.records import noun_for
from infoprune.structure.graph import record_graph

from ..console import progress
from ..data.feed import Feed, Order
from ..workers.group import Workers
from .task import Task

_CHUNKS_PER_STOP_CHECK = 8
_FILE_CHUNK = 16


class Forward(NamedTuple):
    """A model, or its exported file, with the batches that suit it."""

    output: Callable[[Inputs], Any]
    chunk: int
    layout: torch.memory_format = torch.contiguous_format

    @classmethod
    def of_model(cls, model: nn.Module, example: Inputs) -> "Forward":
        frozen = Frozen(model, record_graph(model, example), example)
        return cls(frozen.logits, frozen.chunk, frozen.layout)

    @classmethod
    def of_file(cls, backend: Backend, content: bytes, source: Logits) -> "Forward":
        runner = backend.open(content, torch.get_num_threads())

        def output(inputs: Inputs) -> Any:
            return map_tensors(
                lambda each: each.to(first_tensor(inputs).device), source.from_output(runner(inputs))
            )

        return cls(output, _FILE_CHUNK)

    def rows(self) -> "Forward":
        """With a flat row for each sample; a text's is the mean over its tokens."""

        def row(inputs: Inputs) -> Tensor:
            return joined(
                map_tensors(lambda each: pooled(each, mask_of(inputs)), self.output(inputs))
            ).flatten(1)

        return self._replace(output=row)


class Evaluation(NamedTuple):
    metrics: dict[str, float]  # The one that decides comes first.
    answers: np.ndarray
    quality: np.ndarray
    steady: np.ndarray | None = None
    lower_is_better: bool = False

    @property
    def metric(self) -> float:
        """The one that decides, with the sign at which more is better."""
        return next(iter(self.metrics.values())) * (-1 if self.lower_is_better else 1)

    @property
    def standard_error(self) -> float:
        return float(self.quality.std()) / math.sqrt(len(self.quality))


@runtime_checkable
class EvaluatesItself(Protocol):
    """A task whose metric does not follow from its answers."""

    def evaluate(
        self, model: nn.Module | Forward, feed: Feed, workers: Workers, description: str, brief: bool
    ) -> Evaluation: ...


def evaluate(
    model: nn.Module | Forward,
    task: Task,
    feed: Feed,
    workers: Workers,
    description: str,
    brief: bool = False,
) -> Evaluation:
    """If it is `brief`, the spread of the quality may be a guess."""
    if isinstance(task, EvaluatesItself):
        return task.evaluate(model, feed, workers, description, brief)
    answers = answers_of(model, task, feed, workers, description)
    quality = np.asarray(task.quality(answers, feed.targets), np.float64)
    metrics = {task.metric: float(quality.mean())} | task.other_metrics(answers, feed.targets)
    return Evaluation(metrics, answers, quality, steady=task.steady(answers, feed.targets))


def answers_of(
    model: nn.Module | Forward, task: Task, feed: Feed, workers: Workers, description: str
) -> np.ndarray:
    forward = model if isinstance(model, Forward) else Forward.of_model(model, feed.example())

    def answers(inputs: Inputs) -> Tensor:
        output = forward.output(inputs)
        finite = joined(output).flatten(1).isfinite().all(1, keepdim=True)
        return torch.where(finite, task.answers(output, mask_of(inputs)).double(), math.nan)

    rows = over_samples(forward._replace(output=answers), feed, np.arange(len(feed)), workers, description)
    if broken := np.isnan(rows[:, 0]).sum():
        whole = f"{len(feed)} {noun_for(feed.preprocessing)}"
        raise RunError(f"The model puts out NaN or infinite logits for {broken} of {whole}.")
    return rows


@dataclass
class Baseline:
    """The starting model or the teacher on validation, against which others can fail. It is measured once."""

    model: nn.Module | Forward
    task: Task
    val: Feed
    workers: Workers

    @cached_property
    def evaluation(self) -> Evaluation:
        return evaluate(self.model, self.task, self.val, self.workers, "The reference on validation")

    def judge(self) -> Callable[[Evaluation], str | None]:
        """Return a function that says how a later model has failed, or None."""
        start = self.evaluation.answers
        return lambda later: self.task.failure(later.answers, start, self.val.targets)


def over_samples(
    forward: Forward, feed: Feed, positions: np.ndarray, workers: Workers, description: str
) -> np.ndarray:
    """The output's row for each of these samples. Workers take turns at the chunks."""
    (function, chunk, layout), starts = forward, range(0, len(positions), forward.chunk)
    own, order = starts[workers.rank :: workers.count], feed.by_length(positions)
    positions = positions[order]
    batches = feed.batches([Order(positions[start : start + chunk]) for start in own], layout)
    turns, fitting = math.ceil(len(starts) / workers.count), chunk

    def in_parts(inputs: Inputs, size: int) -> Tensor:
        with FastLinear():
            return torch.cat([function(each) for each in chunks(inputs, size)])

    with torch.no_grad(), progress(description, turns, "batch") as bar:
        width = function(
            in_layout(feed.batch(positions[:1])[0] if feed.walk else feed.example(), layout)
        ).shape[1]
        rows = torch.zeros(len(positions), width, dtype=torch.float64, device=feed.device)
        for turn in range(turns):
            if turn % _CHUNKS_PER_STOP_CHECK == 0:
                workers.stop_if_asked()
            if turn < len(own):
                found, fitting = with_room(partial(in_parts, next(batches)[0]), fitting)
                rows[own[turn] : own[turn] + chunk] = found
            bar.update()
    return workers.total(rows.cpu().numpy())[np.argsort(order)]
