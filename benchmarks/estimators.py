"""Which prices lead to the best cut? The moves, their repairs and the recovery are the same for all."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache, partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from results import record
from short_recovery import ShortRecovery, case_parser
from torch import Tensor

from infoprune.runs.records import Cut
from infoprune.search import ESTIMATORS, pricing
from infoprune.search.knapsack import choose_cut
from infoprune.search.options import Option
from infoprune.search.trials import distortion
from infoprune.stages.training.distill import Teacher

WAYS = {
    "energy": "`energy`",
    "shannon": "`shannon`",
    "fisher": "`fisher`",
    "shannon-alone": "`shannon`, with no distortion",
    "shannon-unlimited": "`shannon`, with no limit",
    "distortion": "Distortion alone",
    "magnitude": "Magnitude, per weight",
    "filters": "Magnitude, per filter",
    "random": "Random",
}


class Comparison(ShortRecovery):
    """All ways share the trials and the teacher's passes, which depend on the seed alone."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._trials = lru_cache(1)(self.pricing._trials(self.bench.stage, self.menu))

    def cuts(self, way: str) -> list[Cut]:
        menu, choose = self.menu, partial(choose_cut, costs=self.costs)
        blind = {
            "magnitude": partial(self._magnitude, torch.numel),
            "filters": partial(self._magnitude, len),
            "random": self._random,
        }
        if way in blind:
            return menu.cuts(choose(np.array([list(map(blind[way], menu.options))])))
        limit = np.inf if way.endswith("-unlimited") else pricing._OWN_LIMIT
        with patch.object(pricing, "_OWN_LIMIT", limit):
            losses = pricing.price(menu, partial(self._measure, way), choose)
        torch.save(self._tried, self.out / f"trials-{self.name}.pt")
        return menu.cuts(choose(losses))

    def outcome(self, way: str) -> dict[str, float]:
        cuts = self.cuts(way)
        plan = json.dumps([(cut.move, sorted(cut.changes.items())) for cut in cuts])
        return self.recovered(hashlib.md5(plan.encode()).hexdigest()[:8], cuts, self._teacher)

    def _measure(self, way: str, taken: Sequence[Option], options: Sequence[Option]) -> np.ndarray:
        """As `Trials` does, with one round."""
        if left := [each for each in options if (frozenset(taken), each) not in self._tried]:
            trials = self._trials(tuple(taken))
            for option in sorted(left, key=trials.position):
                features = trials._features(option)[0][0]
                self._tried[frozenset(taken), option] = features, trials.whole[0], trials.labels
        rows = [_losses(way, *self._tried[frozenset(taken), option]) for option in options]
        return np.array(rows)[:, :, None].repeat(2, 2)

    def _magnitude(self, count: Callable[[Tensor], int], option: Option) -> float:
        """The least squares that the option can take from each layer's weights, divided by their `count`."""
        move, total = self.menu.moves[option.place.move], 0.0
        for op, left in self.effects[option].items():
            if op not in move.layers:
                continue
            weight = move.model.get_parameter(f"{op.module}.weight").detach()
            if not isinstance(left, tuple):
                total += float(weight.square().sum()) * (1 - left) / count(weight)
                continue
            if len(left) == 2:
                parts, kept = _spectrum(move.model, op.module), left[0].outputs
            elif left[0].outputs < move.layers[op].outputs:
                parts, kept = weight.square().flatten(1).sum(1), left[0].outputs
            else:
                parts, kept = weight.square().transpose(0, 1).flatten(1).sum(1), left[0].inputs
            total += float(parts.sort(descending=True).values[kept:].sum()) / count(weight)
        return total

    def _random(self, option: Option) -> float:
        """Each place has a random price per MAC, which grows with the share of it that goes."""
        (move, name), level = option
        share = 1 - level / self.menu.moves[move].full_level(name)
        return self._draws[option.place] * self.menu.saving(option) * share

    @cached_property
    def _draws(self) -> dict[Any, float]:
        rng = np.random.default_rng(self.seed)
        return {place: rng.uniform() for place in self.menu.places}

    @cached_property
    def _tried(self) -> dict[Any, tuple[Tensor, Tensor, Tensor]]:
        path = self.out / f"trials-{self.name}.pt"
        return torch.load(path, weights_only=False) if path.exists() else {}

    @cached_property
    def _teacher(self) -> Teacher:
        teacher, known = self.bench.teacher(), {}
        compute = teacher.targets

        def targets(images: Tensor) -> list[Any]:
            key = hashlib.md5(images.contiguous().numpy().tobytes()).digest()
            return known[key] if key in known else known.setdefault(key, compute(images))

        if not self.bench.trainer.reads_texts:
            teacher.targets = targets
        return teacher


def _losses(way: str, changed: Tensor, whole: Tensor, labels: Tensor) -> tuple[float, float]:
    """The information lost, and the distortion. A price that is to be one figure alone has it twice."""
    distorted = distortion(changed, whole)
    if way == "distortion":
        return distorted, distorted
    estimator = ESTIMATORS[way.partition("-")[0]]
    lost = estimator(whole, labels) - estimator(changed, labels)
    return (max(lost, 1e-6),) * 2 if way.endswith("-alone") else (lost, distorted)


@cache
def _spectrum(model: torch.nn.Module, layer: str) -> Tensor:
    return torch.linalg.svdvals(model.get_parameter(f"{layer}.weight").detach().flatten(1)).square()


if __name__ == "__main__":
    parser = case_parser(__doc__)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    options = parser.parse_args()
    for seed in options.seeds:
        comparison = Comparison(options, seed)
        for way in options.ways:
            row = {"Model": comparison.case.title, "Price": WAYS[way], "Seed": seed}
            record("estimators", row | comparison.outcome(way), keys=3)
