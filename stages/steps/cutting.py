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

_SAMPLES = 256
_BATCH = 16


@dataclass(frozen=True)
class Cutter:
    seed: int
    feed: Feed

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
        # A short text gives fewer rows than an image.
        lengths = self.feed.lengths
        count = _SAMPLES if lengths is None else _SAMPLES * math.ceil(PLACES_PER_SAMPLE / lengths.mean())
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
