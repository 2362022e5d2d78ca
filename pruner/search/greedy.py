"""Greedy selection: what the classifier's input loses when one more unit goes."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

import numpy as np
from torch import Tensor, nn

from ..forward.copying import copied
from ..forward.frozen import to_fastest_layout
from ..forward.inputs import Inputs, in_layout, rows
from ..forward.modes import batch_statistics, head_inputs, measuring
from ..forward.tokens import mask_of, pooled
from ..moves.base import Trial
from ..moves.depth import Depth
from ..structure.segments import split_into_segments
from . import Estimator
from .scoring import NonFiniteError

# Measures each name with the given function, perhaps on several workers; returns a row per name.
Share = Callable[[Sequence[str], Callable[[str], np.ndarray]], np.ndarray]

_SHORTLIST = 6


class Greedy:
    """Removes units from its own copy of a model, and measures what each next one would lose."""

    def __init__(
        self,
        model: nn.Module,
        sample: tuple[Inputs, Tensor],
        estimator: Estimator,
        share: Share,
    ) -> None:
        model, example = copied(model).eval(), rows(sample[0], 0, 1)
        self.inputs = in_layout(sample[0], to_fastest_layout(model, example))
        self.labels, self.estimator, self.share = sample[1], estimator, share
        self.move = Depth(model, example)
        self.applied: list[str] = []

    def catch_up(self, chosen: Sequence[str]) -> None:
        if names := [name for name in chosen if name not in self.applied]:
            model = self.move.apply(names)
            to_fastest_layout(model, self.move.example)
            self.move = Depth(model, self.move.example)
            self.applied += names

    def step(
        self, candidates: Sequence[str], earlier: Mapping[str, float], cost: str
    ) -> tuple[str, dict[str, float]]:
        """The candidate that loses least per unit of `cost` saved, and each candidate's loss.

        One removal changes the others' losses little, so only the candidates that look best by
        their `earlier` losses are measured again, until the best of all is freshly measured.
        """
        move, model = self.move, self.move.model
        saved = {name: max(1, getattr(move.saving([name]), cost)) for name in candidates}
        losses = {name: earlier.get(name, -math.inf) for name in candidates}
        segments = split_into_segments(model, move.structure, move.example)
        steps = {each.name: index for index, step in enumerate(segments.branches) for each in step}
        position = {name: steps[name] for name in candidates}
        state, reached = segments.start(self.inputs), 0

        def information(name: str) -> np.ndarray:
            """The score with that candidate applied; for no name, of the model as it is."""
            nonlocal state, reached
            target = position[name] if name else reached
            if target < reached:
                state, reached = segments.start(self.inputs), 0
            for index in range(reached, target):
                segments.advance(state, index)
            reached = target
            with (
                move.tried(name) if name else nullcontext(Trial(model)) as trial,
                head_inputs(model, move.structure.graph.head) as seen,
            ):
                features = segments.finish(state, reached)
            features = pooled(seen[-1] if seen else features, mask_of(self.inputs))
            if seen:
                features = features[
                    :, [each for each in range(features.shape[1]) if each not in trial.unread]
                ]
            if not features.isfinite().all():
                raise NonFiniteError(f"Without {name or 'any change'}, the model puts out NaN or infinity.")
            return np.array([self.estimator(features, self.labels)])

        with measuring(model), batch_statistics(model):
            stale, whole = set(candidates), None
            while True:
                ranked = sorted(candidates, key=lambda name: losses[name] / saved[name])
                if ranked[0] not in stale:
                    return ranked[0], losses
                shortlist = [name for name in ranked if name in stale][: _SHORTLIST if earlier else None]
                shortlist.sort(key=position.__getitem__)  # In forward order, the prefix runs only once.
                values = self.share(shortlist + ([""] if whole is None else []), information)[:, 0]
                whole = values[-1] if whole is None else whole
                losses |= {name: float(whole - value) for name, value in zip(shortlist, values, strict=False)}
                stale -= set(shortlist)
