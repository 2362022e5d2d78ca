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
from infoprune.moves.base import Move
from infoprune.moves.moments import PLACES_PER_SAMPLE, gather
from infoprune.saved.records import Cut
from infoprune.units import remove_units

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
            example = as_taken(model, self.feed.example())
            if cut.move == "depth":
                model = remove_units(model, cut.changes, example)
                continue
            move = MOVES[cut.move](model, example)
            self.observe(stage, [(move, name) for name in cut.changes])
            model = move.apply(cut.changes)
        stage.workers.copy_from_first(model)
        return model

    def observe(
        self,
        stage: Stage,
        places: Sequence[tuple[Move, str]],
        layout: torch.memory_format = torch.contiguous_format,
    ) -> None:
        """Give the moves, which share one model, their moments. Each worker sums some of the batches."""
        workers, model = stage.workers, places[0][0].model
        count = observed_count(self.feed, self.images)[0]
        chosen = generator(self.seed, Draw.MOMENTS, stage.number).permutation(len(self.feed))[:count]
        chosen = chosen[self.feed.by_length(chosen)]
        parts = np.array_split(chosen, math.ceil(len(chosen) / _BATCH))[workers.rank :: workers.count]
        batches = (in_layout(as_taken(model, self.feed.batch(part)[0]), layout) for part in parts)
        moments = gather(
            model, [probe for move, name in places for probe in move.probes(name)], batches, workers.total
        )
        for move, _ in places:
            move.moments = moments
        workers.stop_if_asked()
