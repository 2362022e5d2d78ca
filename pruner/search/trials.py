"""Trying options on a sample: what the head's input then tells less, and how distorted it is."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import raise_if_out_of_memory
from ..forward.inputs import Inputs, call, chunks, cloned, first_tensor
from ..forward.kernels import FastLinear
from ..forward.modes import batch_statistics, head_inputs, measuring
from ..forward.outputs import Outputs, joined, selected_output
from ..forward.padding import by_length, mask_of, pooled
from ..moves.move import Move, Trial
from ..structure.branches import Structure
from ..structure.graph import Op
from ..structure.segments import split_into_segments
from . import Estimator
from .block_cache import BlockCache
from .options import Option
from .positions import Positions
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
        self.cache = self._checked_cache(first.structure) if len(self.segments) == 1 else None
        self.masks = [mask_of(each) for each in self.chunks]
        self.positions: Positions | None = None
        labels = self.labels.cpu().numpy()
        dealt = np.argsort(np.argsort(labels, kind="stable")) % rounds  # Each class is spread over them.
        self.views = [_View(labels, dealt, rounds)]
        if first.structure.graph.logits_shape[2:] or not self.head:
            with _trying(self.model):
                positions = Positions([self.segments.finish(each, 0) for each in self.states], self.masks)
            if positions.is_dense:
                self.positions = positions
                self.views = [_View(each.labels, dealt[each.samples], rounds) for each in positions.drawn]
        self.whole, _ = self._features(None)
        if not all(each.isfinite().all() for each in self.whole):
            raise NonFiniteError("The model puts out NaN or infinite values.")
        self.information = self._information(self.whole)

    def position(self, option: Option) -> int:
        """The first step that the option changes. Tried in this order, the steps before it run only once."""
        return self.segments.step_of(self._first_op(option).module)

    def __call__(self, option: Option) -> np.ndarray:
        """`[2, 1 + rounds]`: the information lost and the distortion, on all samples and less each round."""
        features, read = self._features(option)
        if not all(each.isfinite().all() for each in features):
            return np.array([self.information, np.full_like(self.information, _MOST_DISTORTION)])
        distortions = [
            [distortion(own[rows], whole[rows]) for rows in view.subsets]
            for view, own, whole in zip(self.views, features, self.whole, strict=True)
        ]
        left = self._information([each[:, read] for each in features])
        return np.array([self.information - left, self._mean(distortions)])

    def _information(self, features: list[Tensor]) -> np.ndarray:
        return self._mean(
            [view.information(self.estimator, each) for view, each in zip(self.views, features, strict=True)]
        )

    def _mean(self, by_view: list[list[float]]) -> np.ndarray:
        return np.average(by_view, 0, [len(view.subsets[0]) for view in self.views])

    def _features(self, option: Option | None) -> tuple[list[Tensor], Tensor | slice]:
        """The head's input, with zeros where it would no longer read; and which columns it would.

        For dense outputs, their values at the drawn positions.
        """
        with _trying(self.model):
            self._advance(self.position(option) if option else 0)
        change = self.moves[option.place.move].tried(option.place.name, option.level) if option else None
        with (
            change or nullcontext(Trial(self.model)) as trial,
            _trying(trial.model),
            head_inputs(trial.model, self.head) as seen,
        ):
            outputs = (self._output(trial.model, option, chunk) for chunk in range(len(self.chunks)))
            if self.positions:
                return self.positions.features(
                    list(map(self.positions.looked_at, outputs, self.masks))
                ), slice(None)
            rows = list(map(joined, outputs))
        parts = map(pooled, seen if len(seen) == len(rows) else rows, self.masks)
        features = torch.cat(list(parts)).reshape(len(self.labels), -1)
        read = torch.tensor([column not in trial.unread for column in range(features.shape[1])])
        features[:, ~read] = 0
        return [features], read

    def _output(self, model: nn.Module, option: Option | None, chunk: int) -> Tensor | Outputs:
        if model is not self.model:
            return selected_output(model, call(model, cloned(self.chunks[chunk])))
        with (
            self.cache.before(self._first_op(option).index, chunk) if self.cache and option else nullcontext()
        ):
            return self.segments.finish(self.states[chunk], self.reached)

    def _checked_cache(self, structure: Structure) -> BlockCache | None:
        """None if a block does more than give its output, so that the model cannot do without its call."""
        cache = BlockCache(self.model, structure)

        def output_from(op: int) -> Tensor:
            with _trying(self.model), cache.before(op, 0):
                return joined(self.segments.finish(self.states[0], 0))

        try:
            whole = output_from(len(structure.graph.ops))
            is_sound = all(torch.equal(whole, output_from(end + 1)) for end in cache.ends.values())
        except Exception as error:
            raise_if_out_of_memory(error)
            return None
        return cache if is_sound else None

    def _first_op(self, option: Option) -> Op:
        return min(self.moves[option.place.move].touched(option.place.name), key=lambda op: op.index)

    def _advance(self, step: int) -> None:
        if step < self.reached:
            self.states, self.reached = [self.segments.start(each) for each in self.chunks], 0
        for index in range(self.reached, step):
            for state in self.states:
                self.segments.advance(state, index)
        self.reached = step


@contextmanager
def _trying(model: nn.Module) -> Iterator[None]:
    with measuring(model), batch_statistics(model), FastLinear():
        yield


def distortion(changed: Tensor, whole: Tensor) -> float:
    """`−log ρ²` between two sets of features. A shift or a scale is free, and independent noises add up."""
    first, second = ((each - each.mean(0)).double().flatten() for each in (changed, whole))
    cosine = float(torch.cosine_similarity(first, second, 0, 1e-30))
    return -math.log(min(1, max(max(cosine, 0) ** 2, math.exp(-_MOST_DISTORTION))))


class _View:
    """Rows of features: all of them, and then those that are not in each round. The first have labels."""

    def __init__(self, labels: np.ndarray, dealt: np.ndarray, rounds: int) -> None:
        self.labels, self.subsets = labels, [np.arange(len(dealt))]
        for number in range(rounds):
            rows = np.flatnonzero(dealt != number)
            self.subsets.append(rows if len(self._labelled(rows)) else self.subsets[0])

    def information(self, estimator: Estimator, features: Tensor) -> list[float]:
        usable = map(self._labelled, self.subsets)
        return [
            estimator(features[rows], torch.from_numpy(self.labels[rows])) if len(rows) else 0
            for rows in usable
        ]

    def _labelled(self, rows: np.ndarray) -> np.ndarray:
        """Those in classes of at least two, if there are two such classes."""
        rows = rows[rows < len(self.labels)]
        usable = np.flatnonzero(np.bincount(self.labels[rows]) >= 2)
        return rows[np.isin(self.labels[rows], usable) & (len(usable) > 1)]
