"""Choosing the whole units that a stage removes, by a rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from infoprune.saved.records import Cut, Result
from infoprune.search import ESTIMATORS
from infoprune.search.greedy import Greedy
from infoprune.search.rules import RULES

from ..config.settings import PruningSettings
from ..console import progress
from ..data.feed import Feed
from ..data.rounds import draw_round
from ..store.stage import Stage
from ..workers.seeds import Draw, generator
from .target import UnitTarget


def policy_of(units: list[str], removed: list[str]) -> np.ndarray:
    return np.array([name not in removed for name in units], dtype=np.uint8)


@dataclass(frozen=True)
class Selection:
    settings: PruningSettings
    seed: int
    feed: Feed
    units: list[str]  # Of the starting model.
    target: UnitTarget

    def __call__(
        self, stage: Stage, model: nn.Module, scores: np.ndarray, earlier: list[Result]
    ) -> list[Cut]:
        return [
            Cut.removing(
                stage.manifest().chosen or self.units_to_remove(stage, model, scores, earlier[-1].removed)
            )
        ]

    def units_to_remove(
        self, stage: Stage, model: nn.Module, scores: np.ndarray, before: list[str]
    ) -> list[str]:
        """In the order that the rule chose them."""
        left = [name for name in self.target.candidates if name not in before]
        arrays = {}

        def is_enough(names: Sequence[str]) -> bool:
            return self.target.is_met(stage, [*before, *names])

        if rule := RULES.get(self.settings.select):
            means = scores[:, [self.units.index(name) for name in left]].mean(0)
            for count in range(1, len(left) + 1):
                chance = generator(self.seed, Draw.POLICY, stage.number)
                if is_enough(chosen := [left[position] for position in rule(means, count, chance)]):
                    break
        else:
            chosen, arrays["greedy.npy"] = self._greedily(stage, model, left, is_enough)
        assert chosen
        arrays["policy.npy"] = policy_of(self.units, [*before, *chosen])
        stage.add(arrays, chosen=chosen)
        return chosen

    def _greedily(
        self, stage: Stage, model: nn.Module, left: list[str], is_enough: Callable[[Sequence[str]], bool]
    ) -> tuple[list[str], np.ndarray]:
        checkpoints = stage.checkpoints("selection")
        state = checkpoints.latest() or {"chosen": [], "losses": []}
        chosen, losses = state["chosen"], state["losses"]
        chance = generator(self.seed, Draw.GREEDY, stage.number)
        sample = self.feed.batch(draw_round(self.feed.labels, self.settings.round_size, chance))
        greedy = Greedy(model, sample, ESTIMATORS[self.settings.score], stage.workers.share)
        cost = "params" if self.target.kind == "params" else "macs"
        with progress(f"Stage {stage.number}: selecting", None, "unit", len(chosen)) as bar:
            while not chosen or not is_enough(chosen):
                greedy.catch_up(chosen)
                candidates = [name for name in left if name not in chosen]
                name, loss = greedy.step(candidates, losses[-1] if losses else {}, cost)
                chosen.append(name)
                losses.append(loss)
                checkpoints.save(len(chosen), state)
                bar.update()
        return chosen, np.array([[step.get(name, np.nan) for name in self.units] for step in losses])
