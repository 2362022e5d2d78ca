"""The seconds that a run's parts should take, before any has been done: for `plan`, and to open a budget."""

import math
import time
from dataclasses import dataclass, replace

import torch

from infoprune.errors import InputError
from infoprune.forward.kernels import FastLinear

from ..method import Method
from ..steps.target import USUAL_CUTS
from ..store.stage import Stage
from ..training.deadline import FEWEST_STEPS
from .budget import Seconds, TimeBudget

RATES = ["seconds: forward", "seconds: step", "seconds: teaching"]  # Among stage 0's timings.
EXPORT_SECONDS = "seconds: export"
HEAD_START = "head start"  # Likewise: the uncut model's speed-up over its teacher.
_EFFORTS = (1.0, 0.5, 0.25, 0.16)
_SEARCH_SHARE = 0.12  # Of the time, for all searches. Longer ones get fewer samples.
_LEAST_TRAINING = 2  # In times the searches, whose forecast is low where a deep cut has much priced again.
_LANDING_CUTS = 4  # Exported and timed, until one meets a speed-up.
_TIMING_SECONDS = 2.0
_REPORT_SECONDS = 2.0


def measured_rates(method: Method, stage: Stage) -> tuple[float, float, float]:
    """Seconds on one worker: for a sample, for a step of retraining, and for an outside teacher's batch."""
    (work, samples), passes = method.score.forward_pass(method.original, method.measure.task.graph), []
    for _ in range(3):
        began = time.perf_counter()
        with torch.no_grad(), FastLinear():
            work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        passes.append((time.perf_counter() - began) / samples)
    new, known = method.recover.step_seconds(stage)
    return min(passes), known, max(0, new - known) if method.clock.teacher else 0


@dataclass(frozen=True)
class Forecast:
    method: Method
    forward: float
    step: float
    export: float
    workers: int
    teaching: float = 0
    head_start: float = 1

    @classmethod
    def of(cls, method: Method, timings: dict[str, float], workers: int) -> "Forecast":
        export = timings.get(EXPORT_SECONDS, 0) * bool(method.clock.backend.suffix)
        return cls(
            method,
            timings[RATES[0]],
            timings[RATES[1]],
            export,
            workers,
            timings[RATES[2]],
            timings.get(HEAD_START, 1),
        )

    @property
    def cuts(self) -> int:
        target = self.method.climb.target
        reached = {"units": 0, "speedup": self.head_start}.get(target.kind, 1)
        return target.cuts_to_come(reached, 0) if target.stages != 0 else 0

    @property
    def measuring(self) -> float:
        # A user's metric sees each sample twice: in the whole, and in a part.
        samples = sum(each.count * (3 if each.walk else 1) for each in self.method.measure.feeds.values())
        return self._passes(samples) + (self.export + _TIMING_SECONDS) * (1 + self.method.clock.int8)

    def search(self, effort: float = 1) -> float:
        """Scoring, selection and the cut, for one stage."""
        method = self.method.with_effort(effort)
        samples, pricing = method.score.passes(), method.select.price
        if pricing.settings.select == "greedy":
            samples += pricing.passes(method.original, method.measure.task.graph, len(method.score.units))
        return self._passes(samples)

    def searches(self, cuts: int, effort: float = 1) -> float:
        """For so many stages, of which the last has its cut confirmed."""
        target = self.method.climb.target
        lands = cuts > 0 and target.kind == "speedup" and math.isfinite(target.amount)
        return cuts * self.search(effort) + lands * _LANDING_CUTS * self.export

    @property
    def planned(self) -> float:
        """The whole run, with its epochs."""
        train, recover = self.method.train, self.method.recover
        per_epoch = recover.trainer.steps_per_epoch
        return self._whole(train.expected_epochs * per_epoch, recover.epochs * per_epoch, self.cuts)

    def _whole(self, start_steps: float, steps: float, cuts: int, effort: float = 1) -> float:
        """A run with so many steps in stage 0 and after it."""
        method, target = self.method, self.method.climb.target
        stages = 1 + target.starts_uncut + cuts + (not target.is_binding) + method.climb.ends_in_shifts
        fitted = len(method.score.feed) * (method.train.origin == "new head")
        training = (0.75 * start_steps + steps) * self.step  # Stage 0 compares no features.
        if self.teaching:
            batches, held_out = method.train.trainer.batches(0), sum(map(len, method.measure.feeds.values()))
            taught = min(start_steps + steps, batches.per_epoch * max(1, batches.cycle))
            training += self.teaching * (taught + held_out / batches.size)
        return (
            self._passes(min(fitted, 5000)) + training + stages * self.measuring + self.searches(cuts, effort)
        )

    def check(self, minutes: float, spent: float, has_start: bool) -> None:
        """Refuse a budget with no room for one cut, and for a training that is worth its search."""
        train, cuts = self.method.train, self.method.climb.target.stages
        start = 0 if has_start else train.epochs * train.trainer.steps_per_epoch
        start = min(start, FEWEST_STEPS) if train.trainer.settings.train_epochs is None else start
        cuts = 1 if cuts is None else cuts
        steps = max(FEWEST_STEPS * cuts, _LEAST_TRAINING * self.searches(cuts, _EFFORTS[-1]) / self.step)
        least = spent + self._whole(start, steps, cuts, _EFFORTS[-1]) + _REPORT_SECONDS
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
