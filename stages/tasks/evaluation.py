"""Passes over a split, with each sample counted once however many workers share it."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from infoprune.errors import RunError
from infoprune.forward.frozen import Frozen, with_room
from infoprune.forward.inputs import Inputs, chunks, first_tensor, in_layout
from infoprune.forward.logits import as_logits
from infoprune.forward.tokens import mask_of
from infoprune.runtimes import RUNTIMES
from infoprune.saved.records import noun_for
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
    return _judged(answers_of(model, task, feed, workers, description), task, feed)


def answers_of(model: nn.Module, task: Task, feed: Feed, workers: Workers, description: str) -> np.ndarray:
    frozen = Frozen(model, record_graph(model, feed.example()), feed.example())
    return _answers(frozen.logits, Pace(frozen.chunk, frozen.layout), task, feed, workers, description)


def evaluate_file(
    content: bytes, squashed: bool, task: Task, feed: Feed, workers: Workers, description: str
) -> Evaluation:
    pace = Pace(_FILE_CHUNK, torch.contiguous_format)
    return _judged(
        _answers(file_logits(content, squashed), pace, task, feed, workers, description), task, feed
    )


def file_logits(content: bytes, squashed: bool) -> Callable[[Inputs], Tensor]:
    """An ONNX file, given one sample at a time: in int8, others in a batch can change a sample's answer."""
    runner = RUNTIMES["onnx"].open(content, torch.get_num_threads())

    def logits(inputs: Inputs) -> Tensor:
        outputs = [as_logits(runner(each), squashed)[0] for each in chunks(inputs, 1)]
        return pad_sequence(outputs, batch_first=True).to(first_tensor(inputs).device)

    return logits


def _judged(answers: np.ndarray, task: Task, feed: Feed) -> Evaluation:
    metrics = task.metrics(answers, feed.labels)
    return Evaluation(metrics[task.metric_name], metrics, answers)


def _answers(
    logits: Callable[[Inputs], Tensor], pace: Pace, task: Task, feed: Feed, workers: Workers, description: str
) -> np.ndarray:
    def answers(inputs: Inputs) -> Tensor:
        output = logits(inputs)
        finite = output.flatten(1).isfinite().all(1, keepdim=True)
        return torch.where(finite, task.answers(output, mask_of(inputs)).double(), math.nan)

    rows = over_samples(answers, pace, feed, np.arange(len(feed)), workers, description)
    if broken := np.isnan(rows[:, 0]).sum():
        whole = f"{len(feed)} {noun_for(feed.preprocessing)}"
        raise RunError(f"The model puts out NaN or infinite logits for {broken} of {whole}.")
    return rows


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
    own, order = starts[workers.rank :: workers.count], feed.by_length(positions)
    positions = positions[order]
    batches = feed.batches([Order(positions[start : start + chunk]) for start in own], layout)
    turns, fitting = math.ceil(len(starts) / workers.count), chunk

    def in_parts(inputs: Inputs, size: int) -> Tensor:
        return torch.cat([function(each) for each in chunks(inputs, size)])

    with torch.no_grad(), progress(description, turns, "batch") as bar:
        width = function(in_layout(feed.example(), layout)).shape[1]
        rows = torch.zeros(len(positions), width, dtype=torch.float64, device=feed.device)
        for turn in range(turns):
            if turn % _CHUNKS_PER_STOP_CHECK == 0:
                workers.stop_if_asked()
            if turn < len(own):
                found, fitting = with_room(partial(in_parts, next(batches)[0]), fitting)
                rows[own[turn] : own[turn] + chunk] = found
            bar.update()
    return workers.total(rows.cpu().numpy())[np.argsort(order)]
