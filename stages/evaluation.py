"""Predictions over a split, with each image counted once however many workers share it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from infoprune.errors import RunError
from infoprune.inference import chunk_size, frozen_copy, to_fastest_layout
from infoprune.modules import logits_of, measuring
from infoprune.structure.graph import record_graph

from .console import progress
from .data.feed import Feed, Order
from .workers import Workers

_CHUNKS_PER_STOP_CHECK = 8


@dataclass(frozen=True)
class Predictions:
    labels: np.ndarray
    ranked: np.ndarray  # [images, up to 5]: the likeliest classes first.

    @property
    def top1(self) -> float:
        return self._percent(self.ranked[:, 0] == self.labels)

    @property
    def top5(self) -> float:
        return self._percent((self.ranked == self.labels[:, None]).any(1))

    def _percent(self, right: np.ndarray) -> float:
        return 100 * int(right.sum()) / len(right)


def predict(model: nn.Module, feed: Feed, workers: Workers, description: str) -> Predictions:
    example = torch.zeros(1, *feed.preprocessing.shape, device=feed.device)
    graph = record_graph(model, example)
    frozen = frozen_copy(model, graph, example)
    layout, chunk = to_fastest_layout(frozen, example), chunk_size(graph, feed.device)
    width = min(5, graph.output.shape[1])

    def likeliest(images: Tensor) -> Tensor:
        logits = logits_of(frozen(images))
        return torch.where(logits.isfinite().all(1, keepdim=True), logits.topk(width).indices, -1)

    with measuring(frozen):
        ranked = over_images(
            likeliest, width, feed, np.arange(len(feed)), chunk, layout, workers, description
        )
    if (broken := ranked[:, 0] < 0).any():
        raise RunError(f"The model puts out NaN or infinite logits for {broken.sum()} of {len(feed)} images.")
    return Predictions(feed.labels, ranked.astype(np.int64))


def over_images(
    function: Callable[[Tensor], Tensor],
    width: int,
    feed: Feed,
    positions: np.ndarray,
    chunk: int,
    layout: torch.memory_format,
    workers: Workers,
    description: str,
) -> np.ndarray:
    """`function`'s row for each of these images. Workers take turns at the chunks."""
    starts = range(0, len(positions), chunk)
    own = starts[workers.rank :: workers.count]
    batches = feed.batches([Order(positions[start : start + chunk]) for start in own], layout)
    rows = torch.zeros(len(positions), width, dtype=torch.float64, device=feed.device)
    turns = math.ceil(len(starts) / workers.count)
    with progress(description, turns, "batch") as bar:
        for turn in range(turns):
            if turn % _CHUNKS_PER_STOP_CHECK == 0:
                workers.stop_if_asked()
            if turn < len(own):
                rows[own[turn] : own[turn] + chunk] = function(next(batches)[0])
            bar.update()
    return workers.total(rows.cpu().numpy())
