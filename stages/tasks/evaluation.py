"""Passes over a split, with each sample counted once however many workers share it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from infoprune.errors import RunError
from infoprune.forward.frozen import Frozen
from infoprune.forward.inputs import Inputs, in_layout
from infoprune.forward.logits import as_logits
from infoprune.runtimes import RUNTIMES
from infoprune.structure.graph import record_graph

from ..console import progress
from ..data.feed import Feed, Order
from ..workers.group import Workers
from . import Task

_CHUNKS_PER_STOP_CHECK = 8
_FILE_CHUNK = 16


class Pace(NamedTuple):
    chunk: int
    layout: torch.memory_format


class Evaluation(NamedTuple):
    metric: float  # The one that decides.
    metrics: dict[str, float]
    answers: np.ndarray


def evaluate(model: nn.Module, task: Task, feed: Feed, workers: Workers, description: str) -> Evaluation:
    frozen = Frozen(model, record_graph(model, feed.example()), feed.example())
    return _evaluate(frozen.logits, Pace(frozen.chunk, frozen.layout), task, feed, workers, description)


def evaluate_file(
    content: bytes, squashed: bool, task: Task, feed: Feed, workers: Workers, description: str
) -> Evaluation:
    pace = Pace(_FILE_CHUNK, torch.contiguous_format)
    return _evaluate(file_logits(content, squashed), pace, task, feed, workers, description)


def file_logits(content: bytes, squashed: bool) -> Callable[[Tensor], Tensor]:
    """An ONNX file, given one image at a time: in int8, others in a batch can change an image's answer."""
    runner = RUNTIMES["onnx"].open(content, torch.get_num_threads())
    return lambda images: as_logits(torch.cat([runner(each) for each in images.split(1)]), squashed).to(
        images.device
    )


def _evaluate(
    logits: Callable[[Inputs], Tensor], pace: Pace, task: Task, feed: Feed, workers: Workers, description: str
) -> Evaluation:
    def answers(inputs: Inputs) -> Tensor:
        output = logits(inputs)
        return torch.where(output.isfinite().all(1, keepdim=True), task.answers(output), math.nan)

    rows = over_samples(answers, pace, feed, np.arange(len(feed)), workers, description)
    if broken := np.isnan(rows[:, 0]).sum():
        raise RunError(f"The model puts out NaN or infinite logits for {broken} of {len(feed)} images.")
    metrics = task.metrics(rows, feed.labels)
    return Evaluation(metrics[task.metric_name], metrics, rows)


def over_samples(
    function: Callable[[Inputs], Tensor],
    pace: Pace,
    feed: Feed,
    positions: np.ndarray,
    workers: Workers,
    description: str,
) -> np.ndarray:
    """`function`'s row for each of these samples. Workers take turns at the chunks."""
    (chunk, layout), starts = pace, range(0, len(positions), pace.chunk)
    own = starts[workers.rank :: workers.count]
    batches = feed.batches([Order(positions[start : start + chunk]) for start in own], layout)
    turns = math.ceil(len(starts) / workers.count)
    with torch.no_grad(), progress(description, turns, "batch") as bar:
        width = function(in_layout(feed.example(), layout)).shape[1]
        rows = torch.zeros(len(positions), width, dtype=torch.float64, device=feed.device)
        for turn in range(turns):
            if turn % _CHUNKS_PER_STOP_CHECK == 0:
                workers.stop_if_asked()
            if turn < len(own):
                rows[own[turn] : own[turn] + chunk] = function(next(batches)[0])
            bar.update()
    return workers.total(rows.cpu().numpy())
