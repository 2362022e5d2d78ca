"""Outputs that have an answer for each pixel, anchor or token, as rows that an estimator can take."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from torch import Tensor

from ..forward.inputs import tensors_in
from ..forward.padding import real_rows

_LOOKED_AT = 8192  # Positions of a chunk.
_KEPT, _ESTIMATED = 4096, 256  # For the distortion, and for the estimator.
_MOST_CLUSTERS = 25  # A round of the default size then has eight samples of each.


def at_positions(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """As `[positions, channels]`, sample by sample. Of a sequence's two axes, the shorter is the channels."""
    if (rows := real_rows(values, mask)).ndim < 3:
        return rows.reshape(len(rows), -1)
    axis = 2 if rows.ndim == 3 and rows.shape[2] <= rows.shape[1] else 1
    return rows.movedim(axis, -1).flatten(0, -2)


def salience(rows: Tensor) -> Tensor:
    """Each position's weight, about 1. Most show background, so half goes to those that stand out."""
    squares = ((rows - rows.mean(0)) / _spread(rows)).square().mean(1)
    return (1 + squares / squares.mean().clamp(min=1e-12)) / 2


def clusters(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Class numbers from k-means, for outputs that have no labels."""
    count = min(_MOST_CLUSTERS, len(np.unique(rows, axis=0)), max(2, math.isqrt(len(rows) // 2)))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "One of the clusters is empty")
        return kmeans2(rows.astype(np.float64), count, minit="++", seed=rng)[1].astype(np.int64)


class Drawn(NamedTuple):
    """Positions of the outputs that share a grid."""

    rows: Tensor  # Among those that are looked at.
    scale: Tensor  # Of each channel.
    samples: np.ndarray  # That each belongs to.
    labels: np.ndarray  # For the first few.


class Positions:
    """Draws positions from the starting outputs of a sample's chunks, and labels them by clustering."""

    def __init__(self, outputs: Sequence[Any], masks: Sequence[Tensor | None]) -> None:
        self.masks, grids = masks, defaultdict(list)
        # One number for each token, such as the start of an answer, looks like a row of classes.
        self.by_token = [
            all(
                mask is not None and each.shape == mask.shape for each, mask in zip(parts, masks, strict=True)
            )
            for parts in zip(*map(tensors_in, outputs), strict=True)
        ]
        counts = [len(each) for each in self._rows(outputs[0], masks[0])]
        for number, count in enumerate(counts):
            grids[count].append(number)
        self.grids, self.is_dense = list(grids.values()), max(counts) > len(next(tensors_in(outputs[0])))
        found = [self.looked_at(*each) for each in zip(outputs, masks, strict=True)] if self.is_dense else []
        owners = self._owners(outputs) if self.is_dense else []
        self.drawn = [
            _draw(torch.cat(rows), *each)
            for rows, *each in zip(zip(*found, strict=True), owners, strict=True)
        ]

    def looked_at(self, output: Any, mask: Tensor | None) -> list[Tensor]:
        """All that has to be kept of a chunk's output."""
        rows = self._rows(output, mask)
        return [torch.cat([_thinned(rows[number]) for number in grid], 1) for grid in self.grids]

    def features(self, found: Sequence[list[Tensor]]) -> list[Tensor]:
        """For each grid, from what was kept of each chunk."""
        grids = zip(zip(*found, strict=True), self.drawn, strict=True)
        return [torch.cat(parts)[drawn.rows] / drawn.scale for parts, drawn in grids]

    def _rows(self, output: Any, mask: Tensor | None) -> list[Tensor]:
        tensors = zip(tensors_in(output), self.by_token, strict=True)
        return [at_positions(each[..., None] if by_token else each, mask) for each, by_token in tensors]

    def _owners(self, outputs: Sequence[Any]) -> list[np.ndarray]:
        found, first = defaultdict(list), 0
        for output, mask in zip(outputs, self.masks, strict=True):
            rows, count = self._rows(output, mask), len(next(tensors_in(output)))
            for number, *_ in self.grids:
                is_tokens = mask is not None and len(rows[number]) == mask.sum()
                sizes = mask.sum(1).cpu() if mask is not None and is_tokens else len(rows[number]) // count
                found[number].append(_thinned(torch.arange(first, first + count).repeat_interleave(sizes)))
            first += count
        return [torch.cat(each).numpy() for each in found.values()]


def _draw(rows: Tensor, samples: np.ndarray) -> Drawn:
    rng, weights = np.random.default_rng(0), salience(rows.nan_to_num(0, 0, 0)).cpu().double().numpy()
    # In the order of a weighted draw without replacement. At most half, or the weights would not tell.
    order = np.argsort(rng.exponential(size=len(rows)) / weights)
    chosen = order[: min(_KEPT, max(_ESTIMATED, len(rows) // 2))]
    scale = _spread(rows[chosen])
    labels = clusters((rows[chosen[:_ESTIMATED]] / scale).nan_to_num(0, 0, 0).cpu().numpy(), rng)
    return Drawn(torch.from_numpy(chosen), scale, samples[chosen], labels)


def _spread(rows: Tensor) -> Tensor:
    """Of each channel. One that hardly varies is not blown up."""
    spread = rows.std(0, correction=0)
    return spread.clamp(min=0.1 * float(spread.detach().median()) + 1e-12)


def _thinned(rows: Tensor) -> Tensor:
    if len(rows) <= _LOOKED_AT:
        return rows
    return rows[torch.randint(len(rows), (_LOOKED_AT,), generator=torch.Generator().manual_seed(0))]
