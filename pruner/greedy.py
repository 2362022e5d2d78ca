"""Greedy selection: what the classifier's input loses when one more unit goes."""

import copy
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack

import numpy as np
from torch import Tensor, nn

from .inference import to_fastest_layout
from .modules import batch_statistics, measuring
from .scoring import ESTIMATORS, NonFiniteError
from .structure.branches import Branch
from .structure.discovery import analyse
from .structure.segments import split_into_segments
from .structure.surgery import cut_out
from .structure.taps import masked

# Measures each name with the given function, perhaps on several workers; returns a row per name.
Share = Callable[[Sequence[str], Callable[[str], np.ndarray]], np.ndarray]

_SHORTLIST = 6


class Greedy:
    """Removes units from its own copy of a model, and measures what each next removal would lose."""

    def __init__(self, model: nn.Module, images: Tensor, labels: Tensor, score: str, share: Share) -> None:
        self.model = copy.deepcopy(model).eval()
        self.example = images[:1]
        self.images = images.contiguous(memory_format=to_fastest_layout(self.model, self.example))
        self.labels, self.estimator, self.share = labels, ESTIMATORS[score], share
        self.structure = analyse(self.model, self.example)

    def remove(self, names: Collection[str]) -> None:
        if names:
            branches = [self.structure.branches[name] for name in names]
            self.model = cut_out(self.model, self.structure, branches, self.example)
            to_fastest_layout(self.model, self.example)
            self.structure = analyse(self.model, self.example)

    def step(
        self, candidates: Sequence[str], earlier: Mapping[str, float], cost: str
    ) -> tuple[str, dict[str, float]]:
        """The candidate that loses least per unit of `cost` saved, and each candidate's loss.

        One removal changes the others' losses little, so only the candidates that look best by
        their `earlier` losses are measured again, until the best of all is freshly measured.
        """
        saved = {name: max(1, getattr(self.structure.saving([name]), cost)) for name in candidates}
        losses = {name: earlier.get(name, -math.inf) for name in candidates}
        segments = split_into_segments(self.model, self.structure, self.example)
        position = {each.name: index for index, step in enumerate(segments.branches) for each in step}
        state, reached = segments.start(self.images), 0
        head_inputs: list[Tensor] = []

        def information(name: str) -> np.ndarray:
            """The score with that unit silenced; for no name, with all in place."""
            nonlocal state, reached
            target = position[name] if name else reached
            if target < reached:
                state, reached = segments.start(self.images), 0
            for index in range(reached, target):
                segments.advance(state, index)
            reached = target
            head_inputs.clear()
            silenced = [self.structure.branches[name]] if name else []
            with masked(self.model, silenced):
                logits = segments.finish(state, reached)
            features = self._still_read(head_inputs[-1], silenced) if head_inputs else logits
            if not features.isfinite().all():
                raise NonFiniteError(f"Without {name or 'any change'}, the model puts out NaN or infinity.")
            return np.array([self.estimator(features, self.labels)])

        with measuring(self.model), batch_statistics(self.model), ExitStack() as hooks:
            if head := self.structure.graph.head:
                layer = self.model.get_submodule(head)
                hooks.enter_context(
                    layer.register_forward_pre_hook(lambda _, args: head_inputs.append(args[0]))
                )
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

    def _still_read(self, head_input: Tensor, silenced: list[Branch]) -> Tensor:
        """A silenced dense layer's channels still reach the head, which only stops reading them."""
        readers = [each for branch in silenced for each in branch.readers]
        gone = {
            channel
            for each in readers
            if each.op.module == self.structure.graph.head
            for channel in each.channels
        }
        return head_input[:, [channel for channel in range(head_input.shape[1]) if channel not in gone]]
