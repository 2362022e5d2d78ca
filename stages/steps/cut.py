"""Making a stage's cuts, each repaired in closed form from what its layers see of the training data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from infoprune.forward.inputs import in_layout
from infoprune.forward.resizing import as_taken
from infoprune.moves import MOVES
from infoprune.moves.moments import PLACES_PER_SAMPLE, Moments, gather
from infoprune.moves.move import Move
from infoprune.runs.records import Cut

from ..data.feed import Feed
from ..store.stage import Stage
from ..workers.seeds import Draw, generator

_IMAGES = 256
_BATCH = 16


def observed_count(feed: Feed, images: int = _IMAGES) -> tuple[int, int]:
    """The samples that moments come from, and the rows that they give. A text gives fewer than an image."""
    each = PLACES_PER_SAMPLE if feed.lengths is None else min(PLACES_PER_SAMPLE, feed.lengths.mean())
    count = min(len(feed), images * math.ceil(PLACES_PER_SAMPLE / each))
    return count, round(count * each)


@dataclass(frozen=True)
class Cutter:
    seed: int
    feed: Feed
    images: int = _IMAGES

    def __call__(self, stage: Stage, model: nn.Module, cuts: list[Cut]) -> nn.Module:
        for cut in cuts:
            move = MOVES[cut.move](model, as_taken(model, self.feed.example()))
            self.observe(stage, [(move, name) for name in cut.changes])
            model = move.apply_checked(cut.changes)
        stage.workers.copy_from_first(model)
        return model

    def observe(
        self,
        stage: Stage,
        places: Sequence[tuple[Move, str]],
        layout: torch.memory_format = torch.contiguous_format,
    ) -> None:
        """Give the moves, which share one model, their moments. Each sum is one worker's, so it is exact."""
        workers, model = stage.workers, places[0][0].model
        count = observed_count(self.feed, self.images)[0]
        chosen = generator(self.seed, Draw.MOMENTS, stage.number).permutation(len(self.feed))[:count]
        chosen = chosen[self.feed.by_length(chosen)]
        parts = np.array_split(chosen, math.ceil(len(chosen) / _BATCH))
        batches = (in_layout(as_taken(model, self.feed.batch(part)[0]), layout) for part in parts)
        probes = list(dict.fromkeys(probe for move, name in places for probe in move.probes(name)))
        moments = gather(model, probes[workers.rank :: workers.count], batches)
        for index, probe in enumerate(probes if workers.count > 1 else ()):
            sums = workers.from_one(
                index % workers.count, moments[probe].sums.cpu() if probe in moments else None
            )
            moments[probe] = Moments(sums.to(self.feed.device))
        for move, _ in places:
            move.moments = moments
        workers.stop_if_asked()
