"""Asking the starting model, on a few training samples of each class, what retraining must respect."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import nn

from ..data.feed import Feed
from ..tasks.evaluation import Forward, over_samples
from ..tasks.task import Task
from ..workers.group import Workers
from ..workers.seeds import Draw, generator

_SAMPLES, _PER_CLASS = 1000, (8, 200)


@dataclass
class Probes:
    """Each answer is worked out on first use, from the model's weights at that time."""

    model: nn.Module
    task: Task
    feed: Feed
    seed: int
    workers: Workers

    @cached_property
    def balanced_task(self) -> Task:
        if self.task.reads != "classes":
            return self.task
        labels = self.feed.labels[self._positions]
        weights = np.bincount(self.feed.labels)[labels] / np.bincount(labels)[labels]
        return self.task.balanced_like(self._outputs, labels, weights / weights.mean())

    @cached_property
    def mirroring_is_harmless(self) -> bool:
        if self.task.reads == "none":
            return True  # The teacher sees the same view.
        forward = self._forward
        flipped = forward._replace(output=lambda images: forward.output(images.flip(3)))
        mirrored = over_samples(flipped, self.feed, self._positions, self.workers, "Trying mirror images")
        return self.task.survives_mirroring(self._outputs, mirrored, self.feed.labels[self._positions])

    @cached_property
    def _positions(self) -> np.ndarray:
        order, present = (
            generator(self.seed, Draw.PROBES).permutation(len(self.feed)),
            np.unique(self.feed.labels),
        )
        each = np.clip(_SAMPLES // len(present), *_PER_CLASS)
        return np.concatenate([order[self.feed.labels[order] == label][:each] for label in present])

    @property
    def _forward(self) -> Forward:
        return Forward.of_model(self.model, self.feed.example()).rows()

    @cached_property
    def _outputs(self) -> np.ndarray:
        return over_samples(
            self._forward, self.feed, self._positions, self.workers, "The starting model's balance"
        )
