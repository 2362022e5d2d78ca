"""Scoring every unit from one forward pass per round."""

import math
from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import InputError, RunError, suggestion
from ..forward.frozen import Frozen, with_room
from ..forward.inputs import Inputs, chunks, first_tensor, map_tensors, rows
from ..forward.kernels import FastLinear
from ..forward.modes import measuring
from ..forward.padding import by_length, mask_of, pooled
from ..metrics import fisher_divergence
from ..structure.branches import Branch
from ..structure.discovery import analyse
from ..structure.segments import split_into_segments
from ..structure.taps import tapped
from . import ESTIMATORS, Estimator

_MOST_OPEN_BRANCHES = 4  # A step with more than this runs on the whole round, to keep memory flat.


def score_units(
    model: nn.Module, rounds: Iterable[tuple[Inputs, Tensor]], score: str = "energy"
) -> np.ndarray:
    """How much each unit's output tells about the label, as float64 `[rounds, units]`.

    Args:
        model: Measured in eval mode, and left as it was.
        rounds: Pairs of inputs and labels, with a few hundred samples each. Where the inputs are a dict
            with an `attention_mask`, a unit's output is averaged over the real tokens.
        score: `energy`, `fisher`, `shannon`, or `energy-ped` for the published energy form.
    """
    if score not in ESTIMATORS:
        raise InputError(f"score must be one of {', '.join(ESTIMATORS)}.{suggestion(score, ESTIMATORS)}")
    device = next(model.parameters(), torch.empty(0)).device
    scorer, scores = None, []
    for inputs, labels in rounds:
        inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
        inputs = inputs if isinstance(inputs, (tuple, dict)) else torch.as_tensor(inputs)
        inputs = map_tensors(lambda tensor: tensor.to(device), inputs)
        scorer = scorer or Scorer(model, rows(inputs, 0, 1), ESTIMATORS[score])
        scores.append(scorer(inputs, torch.as_tensor(labels)))
    if not scores:
        raise InputError("Scoring needs at least one round of (images, labels).")
    return np.stack(scores)


class Scorer:
    """Scores rounds block by block: chunks of images all pass one block before any goes on.

    So a branch's output is reduced, and dropped, as soon as the whole round has produced it.
    """

    def __init__(self, model: nn.Module, example: Inputs, estimator: Estimator) -> None:
        structure = analyse(model, example)
        frozen = Frozen(model, structure.graph, example)
        self.estimator, self.names = estimator, list(structure.branches)
        self.model, self.layout = frozen.model, frozen.layout
        self.segments = split_into_segments(self.model, structure, example)
        self.chunk: int | None = frozen.chunk
        repeated = any(structure.graph.calls[each.site.module] > 1 for each in structure.branches.values())
        is_pooled = mask_of(example) is not None  # Which leaves little to hold.
        if repeated or (max(map(len, self.segments.branches)) > _MOST_OPEN_BRANCHES and not is_pooled):
            self.chunk = None

    def __call__(self, inputs: Inputs, labels: Tensor) -> np.ndarray:
        if (size := len(first_tensor(inputs))) != len(labels):
            raise InputError(f"A round has {size} samples but {len(labels)} labels.")
        score = partial(self._scores, *by_length(inputs, labels))
        if self.chunk is None:
            return score(size)
        scores, self.chunk = with_room(score, self.chunk)
        return scores

    def _scores(self, inputs: Inputs, labels: Tensor, chunk: int) -> np.ndarray:
        size, parts, mask = len(labels), chunks(inputs, chunk), None
        scores: dict[str, float] = {}
        outputs: dict[Branch, _Output] = {}

        def collect(branch: Branch, features: Tensor, stream: list[Tensor]) -> None:
            if branch.name in scores:
                return  # A block that runs twice is scored on its first call.
            output = outputs.setdefault(branch, _Output(size))
            joined = stream if self.estimator is fisher_divergence else []
            count = features.numel() // math.prod(branch.features.shape) if mask is None else len(mask)
            own, *others = (_rows(each, branch, count, mask) for each in (features, *joined))
            output.add(own, others)
            if output.filled == size:
                scores[branch.name] = self._reduce(branch, outputs.pop(branch), labels)

        with measuring(self.model), FastLinear():
            states = [self.segments.start(each, self.layout) for each in parts]
            for index, branches in enumerate(self.segments.branches):
                if len(scores) == len(self.names):
                    break
                with tapped(self.model, branches, collect):
                    for state, part in zip(states, parts, strict=True):
                        mask = mask_of(part)
                        self.segments.advance(state, index)
        return np.array([scores.get(name, math.nan) for name in self.names], dtype=np.float64)

    def _reduce(self, branch: Branch, output: "_Output", labels: Tensor) -> float:
        noise = output.stream_variance()
        options = {"noise_variance": noise} if 0 < noise < math.inf else {}
        try:
            return self.estimator(output.features, labels, **options)
        except ValueError as error:
            if "NaN" in str(error):
                raise NonFiniteError(f"Unit {branch.name} puts out NaN or infinite values.") from error
            raise InputError(str(error)) from error


class NonFiniteError(RunError, ValueError):
    """A unit's output cannot be scored."""


class _Output:
    """One branch's output over a round, filled chunk by chunk."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.filled = 0
        self.features = torch.empty(0)
        self.stream_sums: list[Tensor] = []
        self.stream_origin = torch.empty(0)

    def add(self, flat: Tensor, stream: list[Tensor]) -> None:
        if len(flat) == self.rows:
            self.features = flat
        else:
            if not self.filled:
                self.features = flat.new_empty(self.rows, flat.shape[1])
            self.features[self.filled : self.filled + len(flat)] = flat
        if stream:
            values = stream[0] if len(stream) == 1 else torch.cat(stream, 1)
            # Sums about the first image keep their precision when the stream's mean is large.
            if not self.filled:
                self.stream_origin = values[0].float().clone()
                self.stream_sums = [torch.zeros_like(self.stream_origin) for _ in range(2)]
            values = values - self.stream_origin
            self.stream_sums[0] += values.sum(0)
            self.stream_sums[1] += values.square_().sum(0)
        self.filled += len(flat)

    def stream_variance(self) -> float:
        if not self.stream_sums:
            return 0.0
        total, squares = (sums.double() for sums in self.stream_sums)
        return float((squares - total.square() / self.rows).mean() / (self.rows - 1))


def _rows(values: Tensor, branch: Branch, count: int, mask: Tensor | None) -> Tensor:
    """One row for each of `count` samples. Column order is free, so memory order saves a copy."""
    # Sequence-first transformers keep the batch second; windowed ones fold windows into it.
    sizes = zip(values.shape, branch.features.shape, strict=False)
    batch = next((axis for axis, (size, single) in enumerate(sizes) if size == single * count), 0)
    if mask is not None and values.ndim == 3:
        return pooled(values.movedim(batch, 0), mask).reshape(count, -1)
    others = sorted(set(range(values.ndim)) - {batch}, key=lambda axis: -values.stride()[axis])
    return values.permute(batch, *others).reshape(count, -1)
