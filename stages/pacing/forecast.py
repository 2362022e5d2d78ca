"""The seconds that a run's parts should take, before any has been done: for `plan`, and to open a budget."""

import math
import time
from dataclasses import dataclass, replace

import numpy as np
import torch

from infoprune.errors import InputError
from infoprune.forward.frozen import Frozen
from infoprune.forward.inputs import in_layout
from infoprune.forward.kernels import FastLinear
from infoprune.moves import MOVES
from infoprune.structure.layers import find_layers

from ..method import Method
from ..steps.cut import observed_count
from ..steps.price import trial_size
from ..steps.target import USUAL_CUTS
from ..store.stage import Stage
from ..training.deadline import FEWEST_STEPS
from .budget import Seconds, TimeBudget

RATES, EXPORT_SECONDS = ["seconds: forward", "seconds: step"], "seconds: export"  # Among stage 0's timings.
_EFFORTS = (1.0, 0.5, 0.25, 0.16)
_SEARCH_SHARE = 0.12  # Of the time, for all searches. Longer ones get fewer samples.
_TIMING_SECONDS = 2.0
_REPORT_SECONDS = 2.0


def measured_rates(method: Method, stage: Stage) -> tuple[float, float]:
    """The seconds that the starting model takes on one worker for a sample, and for a step of retraining."""
    feed, graph = method.score.feed, method.measure.task.graph
    frozen, positions = Frozen(method.original, graph, feed.example()), np.arange(len(feed))
    if (lengths := feed.lengths) is not None:
        positions = np.argsort(abs(lengths - lengths.mean()), kind="stable")
    positions, passes = positions[: frozen.chunk], []
    inputs = in_layout(feed.batch(positions)[0], frozen.layout)
    for _ in range(3):
        began = time.perf_counter()
        with torch.no_grad(), FastLinear():
            frozen.logits(inputs)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        passes.append((time.perf_counter() - began) / len(positions))
    return min(passes), method.recover.step_seconds(stage)


@dataclass(frozen=True)
class Forecast:
    method: Method
    forward: float
    step: float
    export: float
    workers: int

    @classmethod
    def of(cls, method: Method, timings: dict[str, float], workers: int) -> "Forecast":
        export = timings.get(EXPORT_SECONDS, 0) * bool(method.clock.backend.suffix)
        return cls(method, timings[RATES[0]], timings[RATES[1]], export, workers)

    @property
    def cuts(self) -> int:
        target = self.method.climb.target
        return target.cuts_to_come(0 if target.kind == "units" else 1, 0) if target.stages != 0 else 0

    @property
    def measuring(self) -> float:
        # A user's metric sees each sample twice: in the whole, and in a part.
        samples = sum(each.count * (3 if each.walk else 1) for each in self.method.measure.feeds.values())
        return self._passes(samples) + (self.export + _TIMING_SECONDS) * (1 + self.method.clock.int8)

    def search(self, effort: float = 1) -> float:
        """Scoring, selection and the cut, for one stage."""
        method, graph = self.method.with_effort(effort), self.method.measure.task.graph
        feed, scoring, pricing = method.score.feed, method.score.settings, method.select.price
        samples = scoring.rounds * min(scoring.round_size, len(feed))
        if pricing.settings.select != "greedy":
            return self._passes(samples)
        layers = list(find_layers(method.original, graph).values())
        work = [MOVES[name].work(len(method.score.units), layers) for name in scoring.shrink]
        trials = round(sum(each.trials for each in work))
        samples += trials * trial_size(min(pricing.settings.round_size, len(feed)), trials)
        observed, rows = observed_count(feed, pricing.cutter.images)
        macs = sum(rows * side**2 + each.solving * side**3 for each in work for side in each.channels)
        return self._passes(samples + 2 * observed + macs / max(graph.macs, 1e6))

    @property
    def planned(self) -> float:
        """The whole run, with its epochs."""
        train, recover = self.method.train, self.method.recover
        per_epoch = recover.trainer.steps_per_epoch
        return self._whole(train.epochs * per_epoch, recover.epochs * per_epoch, self.cuts)

    def _whole(self, start_steps: float, steps: float, cuts: int, effort: float = 1) -> float:
        """A run with so many steps in stage 0 and after it."""
        method, target = self.method, self.method.climb.target
        stages = 1 + target.starts_uncut + cuts + (not target.is_binding) + method.climb.ends_in_shifts
        fitted = len(method.score.feed) * (method.train.origin == "new head")
        training = (0.75 * start_steps + steps) * self.step  # Stage 0 has no teacher.
        return (
            self._passes(min(fitted, 5000)) + training + stages * self.measuring + cuts * self.search(effort)
        )

    def check(self, minutes: float, spent: float, has_start: bool) -> None:
        """Refuse a budget with no room for one cut and the shortest of trainings."""
        train, cuts = self.method.train, self.method.climb.target.stages
        start = 0 if has_start else train.epochs * train.trainer.steps_per_epoch
        start = min(start, FEWEST_STEPS) if train.trainer.settings.train_epochs is None else start
        cuts = 1 if cuts is None else cuts
        least = spent + self._whole(start, FEWEST_STEPS * cuts, cuts, _EFFORTS[-1]) + _REPORT_SECONDS
        if least > 60 * minutes:
            enough = math.ceil(1.2 * least / 6) / 10  # With room for the next measurement to differ.
            raise InputError(
                f"--minutes {minutes:g} is too short for this run here. Give it at least {enough:g}."
            )

    def within(self, minutes: float) -> Method:
        """The method with this budget, and a search that suits it."""
        method, seconds = self.method, 60 * minutes
        allowed = _SEARCH_SHARE * seconds / max(1, method.climb.target.stages or min(self.cuts, USUAL_CUTS))
        effort = next((each for each in _EFFORTS if self.search(each) <= allowed), _EFFORTS[-1])
        budget = TimeBudget(
            **vars(method.climb.budget),
            seconds=seconds - _REPORT_SECONDS,
            forecast=Seconds(self.search(effort), self.measuring, self.step),
            steps_per_epoch=method.recover.trainer.steps_per_epoch,
        )
        return replace(method.with_effort(effort), climb=replace(method.climb, budget=budget))

    def _passes(self, samples: float) -> float:
        return samples * self.forward / self.workers
