"""What each option loses, in the estimator's measure of information about the label."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from ..forward.inputs import Inputs, chunks, first_tensor
from ..forward.modes import batch_statistics, head_inputs, measuring
from ..forward.outputs import output_for
from ..forward.tokens import by_length, mask_of, pooled
from ..moves.base import Move, Trial
from ..structure.segments import split_into_segments
from . import Estimator
from .options import Menu, Option, Place
from .scoring import NonFiniteError

_CHUNK = 50  # Enough for BatchNorm's statistics.
_TEXT_CHUNK = 24  # Fewer are closer in length.
_MOST_DISTORTION = 5.0
_OWN_WEIGHT = 0.5  # Of a trial's own information loss, beside what its distortion predicts.


def trial_options(menu: Menu) -> list[Option]:
    """One level of each place is tried, if the others' errors can be worked out from it; else all are."""
    options = []
    for place, levels in menu.places.items():
        scalable = menu.moves[place.move].errors(place.name) is not None
        options += [Option(place, level) for level in ([levels[len(levels) // 2]] if scalable else levels)]
    return options


class Trials:
    """Runs a sample through the model with one option at a time. The moves must share one model."""

    def __init__(
        self, moves: Mapping[str, Move], sample: tuple[Inputs, Tensor], estimator: Estimator
    ) -> None:
        first, (inputs, self.labels) = next(iter(moves.values())), by_length(*sample)
        self.moves, self.estimator, self.model, self.head = (
            moves,
            estimator,
            first.model,
            first.structure.graph.head,
        )
        count = len(first_tensor(inputs))
        most = _CHUNK if mask_of(inputs) is None else _TEXT_CHUNK
        self.chunks = chunks(inputs, math.ceil(count / math.ceil(count / most)))
        self.segments = split_into_segments(self.model, first.structure, first.example)
        self.states, self.reached = [self.segments.start(each) for each in self.chunks], 0
        self.whole = self._features(None)
        self.information = estimator(self.whole, self.labels)

    def position(self, option: Option) -> int:
        """The first step that the option changes. Tried in this order, the steps before it run only once."""
        move, name = self.moves[option.place.move], option.place.name
        return self.segments.step_of(min(move.touched(name), key=lambda op: op.index).module)

    def __call__(self, option: Option) -> np.ndarray:
        """The information lost at the head, and how distorted the head's input is."""
        features = self._features(option)
        if not features.isfinite().all():
            return np.array([self.information, _MOST_DISTORTION])
        return np.array(
            [self.information - self.estimator(features, self.labels), distortion(features, self.whole)]
        )

    def _features(self, option: Option | None) -> Tensor:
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
        features[:, sorted(trial.unread)] = 0
        if option is None and not features.isfinite().all():
            raise NonFiniteError("The model puts out NaN or infinite values.")
        return features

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


def prices(menu: Menu, tried: Sequence[Option], results: np.ndarray) -> dict[Option, float]:
    """From the rows that `Trials` gave, a loss for every option.

    One trial's information loss is noisy, and misses what the model knows beyond the sample. So it is
    blended with the trial's distortion, at the rate at which distortion costs information in all trials.
    """
    lost, distorted = results[:, 0], results[:, 1].clip(min=1e-9)
    rate = max(lost.sum(), 0) / distorted.sum() or 1.0
    expected = rate * distorted
    blended = _OWN_WEIGHT * lost.clip(0, 3 * expected) + (1 - _OWN_WEIGHT) * expected
    blended *= [menu.moves[option.place.move].lasting_loss for option in tried]
    losses = dict(zip(tried, blended.tolist(), strict=True))
    for (place, level), loss in list(losses.items()):
        if errors := _errors(menu, place):
            losses |= {
                Option(place, each): loss * errors[each] / errors[level] for each in menu.places[place]
            }
    return losses


def channel_scores(menu: Menu, losses: Mapping[Option, float]) -> dict[str, np.ndarray]:
    """For each place that is made of parts, the loss once a part and all that score less are gone."""
    scores = {}
    for place, levels in menu.places.items():
        if (parts := menu.moves[place.move].parts(place.name)) is not None:
            scores[place.name] = parts * losses[Option(place, levels[-1])] / _errors(menu, place)[levels[-1]]
    return scores


def _errors(menu: Menu, place: Place) -> dict[int, float]:
    move = menu.moves[place.move]
    if (errors := move.errors(place.name)) is None:
        return {}
    # Dead channels have no error at all, and would leave nothing to scale by.
    return dict(zip(move.levels(place.name), (errors + 1e-6 * errors.max() + 1e-30).tolist(), strict=True))
