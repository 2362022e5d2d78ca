"""Trying options on a sample: what the head's input then tells less, and how distorted it is."""

import math
from collections.abc import Mapping
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from ..forward.inputs import Inputs, chunks, first_tensor
from ..forward.modes import batch_statistics, head_inputs, measuring
from ..forward.outputs import output_for
from ..forward.padding import by_length, mask_of, pooled
from ..moves.move import Move, Trial
from ..structure.segments import split_into_segments
from . import Estimator
from .options import Option
from .unit_scores import NonFiniteError

_CHUNK = 50  # Enough for BatchNorm's statistics.
_TEXT_CHUNK = 24  # Fewer are closer in length.
_MOST_DISTORTION = 5.0


class Trials:
    """Runs a sample through the model with one option at a time. The moves must share one model."""

    def __init__(
        self, moves: Mapping[str, Move], sample: tuple[Inputs, Tensor], estimator: Estimator, rounds: int
    ) -> None:
        first, (inputs, self.labels) = next(iter(moves.values())), by_length(*sample)
        self.moves, self.estimator = moves, estimator
        self.model, self.head = first.model, first.structure.graph.head
        count = len(first_tensor(inputs))
        most = _CHUNK if mask_of(inputs) is None else _TEXT_CHUNK
        self.chunks = chunks(inputs, math.ceil(count / math.ceil(count / most)))
        self.segments = split_into_segments(self.model, first.structure, first.example)
        self.states, self.reached = [self.segments.start(each) for each in self.chunks], 0
        self.subsets = [np.arange(count), *_leaving_out_rounds(self.labels.cpu().numpy(), rounds)]
        self.whole, _ = self._features(None)
        self.information = [estimator(self.whole[rows], self.labels[rows]) for rows in self.subsets]

    def position(self, option: Option) -> int:
        """The first step that the option changes. Tried in this order, the steps before it run only once."""
        move, name = self.moves[option.place.move], option.place.name
        return self.segments.step_of(min(move.touched(name), key=lambda op: op.index).module)

    def __call__(self, option: Option) -> np.ndarray:
        """`[2, 1 + rounds]`: the information lost and the distortion, on all samples and less each round."""
        features, read = self._features(option)
        if not features.isfinite().all():
            return np.array([self.information, [_MOST_DISTORTION] * len(self.subsets)])
        left = [self.estimator(features[rows][:, read], self.labels[rows]) for rows in self.subsets]
        distortions = [distortion(features[rows], self.whole[rows]) for rows in self.subsets]
        return np.array([np.subtract(self.information, left), distortions])

    def _features(self, option: Option | None) -> tuple[Tensor, Tensor]:
        """The head's input, with zeros where it would no longer read; and which columns it would."""
        with measuring(self.model), batch_statistics(self.model):
            self._advance(self.position(option) if option else 0)
        change = self.moves[option.place.move].tried(option.place.name, option.level) if option else None
        with (
            change or nullcontext(Trial(self.model)) as trial,
            measuring(trial.model),
            batch_statistics(trial.model),
            head_inputs(trial.model, self.head) as seen,
        ):
            if trial.model is self.model:
                outputs = [self.segments.finish(state, self.reached) for state in self.states]
            else:
                outputs = [output_for(trial.model, each) for each in self.chunks]
        parts = zip(seen if len(seen) == len(outputs) else outputs, map(mask_of, self.chunks), strict=True)
        features = torch.cat([pooled(*each) for each in parts]).reshape(len(self.labels), -1)
        read = torch.tensor([column not in trial.unread for column in range(features.shape[1])])
        features[:, ~read] = 0
        if option is None and not features.isfinite().all():
            raise NonFiniteError("The model puts out NaN or infinite values.")
        return features, read

    def _advance(self, step: int) -> None:
        if step < self.reached:
            self.states, self.reached = [self.segments.start(each) for each in self.chunks], 0
        for index in range(self.reached, step):
            for state in self.states:
                self.segments.advance(state, index)
        self.reached = step


def distortion(changed: Tensor, whole: Tensor) -> float:
    """`−log ρ²` between two sets of features. A shift or a scale is free, and independent noises add up."""
    first, second = ((each - each.mean(0)).double().flatten() for each in (changed, whole))
    cosine = float(torch.cosine_similarity(first, second, 0, 1e-30))
    return -math.log(min(1, max(max(cosine, 0) ** 2, math.exp(-_MOST_DISTORTION))))


def _leaving_out_rounds(labels: np.ndarray, rounds: int) -> list[np.ndarray]:
    """Deal each class into the rounds, and give for each round the samples that are not in it."""
    dealt, subsets = np.argsort(np.argsort(labels, kind="stable")) % rounds, []
    for number in range(rounds):
        usable = np.flatnonzero(np.bincount(labels[dealt != number]) >= 2)
        rows = (dealt != number) & np.isin(labels, usable)
        subsets.append(np.flatnonzero(rows) if len(usable) > 1 else np.arange(len(labels)))
    return subsets
