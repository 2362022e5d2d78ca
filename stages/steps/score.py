"""Each unit's own score, shared among workers and saved round by round."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import nn

from infoprune.forward.frozen import Frozen
from infoprune.forward.inputs import in_layout
from infoprune.forward.resizing import as_taken
from infoprune.search import ESTIMATORS
from infoprune.search.unit_scores import Scorer
from infoprune.structure.graph import Graph

from ..console import progress
from ..data.feed import Feed
from ..data.rounds import draw_round
from ..store.stage import Stage
from ..workers.process import return_freed_memory
from ..workers.seeds import Draw, generator
from .config import SearchConfig


@dataclass(frozen=True)
class Scoring:
    settings: SearchConfig
    seed: int
    feed: Feed
    units: list[str]  # Of the starting model.

    def __call__(self, stage: Stage, model: nn.Module) -> np.ndarray:
        """`[rounds, units]`, with NaN for the units that earlier stages removed."""
        if "scores.npy" in stage.manifest().files:
            return stage.array("scores.npy")
        stage.is_at("scoring")
        scores = np.full((self.settings.rounds, len(self.units)), np.nan)
        names, found = self._scored(stage, model)
        if names:
            scores[:, [self.units.index(name) for name in names]] = found
            stage.add({"scores.npy": scores})
        return scores

    def passes(self) -> float:
        """Its work for a stage, in forward passes of one sample."""
        return self.settings.rounds * min(self.settings.round_size, len(self.feed))

    def forward_pass(self, model: nn.Module, graph: Graph) -> tuple[Callable[[], object], float]:
        """A usual pass to time, and the number of its samples."""
        frozen, positions = Frozen(model, graph, self.feed.example()), np.arange(len(self.feed))
        if (lengths := self.feed.lengths) is not None:
            positions = np.argsort(abs(lengths - lengths.mean()), kind="stable")
        positions = positions[: frozen.chunk]
        return partial(frozen.logits, in_layout(self.feed.batch(positions)[0], frozen.layout)), len(positions)

    def _scored(self, stage: Stage, model: nn.Module) -> tuple[list[str], np.ndarray]:
        scorer = Scorer(model, as_taken(model, self.feed.example()), ESTIMATORS[self.settings.score])
        return scorer.names, self._rounds(stage, scorer) if scorer.names else np.empty(0)

    def _rounds(self, stage: Stage, scorer: Scorer) -> np.ndarray:
        feed, rounds, workers = self.feed, self.settings.rounds, stage.workers
        checkpoints = stage.checkpoints("scoring")
        saved = checkpoints.latest()
        rows = saved["rows"].numpy()[:rounds] if saved else np.zeros((0, len(scorer.names)))

        def draw(number: int) -> np.ndarray:
            rng = generator(self.seed, Draw.ROUND, stage.number, number)
            return draw_round(feed.labels, self.settings.round_size, rng)

        def score(positions: np.ndarray) -> np.ndarray:
            return_freed_memory()
            images, labels = feed.batch(positions)
            return scorer(as_taken(scorer.model, images), labels)

        first = draw(0)
        score_first = cache(lambda: score(first))

        def score_round(number: int) -> np.ndarray:
            # A round can hold a small data set whole, and then there is nothing new to score.
            positions = draw(number)
            return score_first() if set(positions) == set(first) else score(positions)

        with progress(f"Stage {stage.number}: scoring", rounds, "round", len(rows)) as bar:
            while len(rows) < rounds:
                numbers = range(len(rows), rounds)[: workers.count]
                rows = np.concatenate([rows, workers.share(numbers, score_round, len(scorer.names))])
                checkpoints.save(len(rows), {"rows": torch.from_numpy(rows)})
                bar.update(len(numbers))
                stage.is_at("scoring")
        return rows
