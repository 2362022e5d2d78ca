"""What a run may spend on training, in epochs or in minutes, and each stage's part of it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..store.stage import ENDED_AT, MEASURING_SECONDS, STEP_SECONDS, History, Stage
from ..training.deadline import FEWEST_STEPS, Deadline

_START_SHARE = 0.3  # Of the time, which stage 0 may train for.
_OVERHEAD_SHARE = 0.25  # Of the time after stage 0, for all but training steps.
_FINE_TUNING_SHARE = 0.03  # Of the time, for int8.
_OVERDRAFT = 0.1  # Of the epochs, for a cut that is needed after all are spent.
_SETTLED_EPOCHS = "budget: epochs"  # Among a stage's timings, if an earlier release began its training.


class Allowance(NamedTuple):
    epochs: float  # With a deadline, an estimate.
    deadline: Deadline | None = None
    is_overdrawn: bool = False


class Seconds(NamedTuple):
    """What a stage takes before its training and after it, and for a step."""

    search: float
    measuring: float
    step: float


@dataclass(frozen=True)
class Budget:
    """Of epochs. No clock has a say, so that the same command gives the same result."""

    epochs: float
    held_back: float = 0  # The share that is kept for a last stage in powers of two.

    def left(self, history: History, cuts: int = 0) -> float:
        """The share of the budget that is left for training, after the overhead of so many more cuts."""
        spent = sum(each.epochs for each in history.trained)
        return 1 - self.held_back - spent / self.epochs if self.epochs else float(cuts > 0)

    def cuts_within_reach(self, history: History) -> float:
        """How many more cuts would leave most of the time to training."""
        return math.inf

    def for_start(self, stage: Stage, epochs: float) -> Allowance:
        return Allowance(epochs)

    def for_stage(self, stage: Stage, share: float, later: int) -> Allowance:
        """This share of the training that is left, where `later` more stages will follow."""
        if (left := self.left(stage.history())) > 1e-9:
            return Allowance(round(share * left * self.epochs, 12))
        return Allowance(_OVERDRAFT * self.epochs, is_overdrawn=self.epochs > 0)

    def for_fine_tuning(self, stage: Stage, epochs: float, later: int) -> Allowance:
        return Allowance(epochs)


@dataclass(frozen=True, kw_only=True)
class TimeBudget(Budget):
    """Of seconds. It reads the clock only through what the stages store."""

    seconds: float
    forecast: Seconds  # Until a stage has shown better.
    steps_per_epoch: int

    def left(self, history: History, cuts: int = 0) -> float:
        ends, each = _ends(history), self._seconds(history)
        overhead = each.measuring + cuts * (each.search + each.measuring)
        return (self.seconds - ends[-1] - overhead) / max(1e-9, self.seconds - ends[0]) - self.held_back

    def cuts_within_reach(self, history: History) -> float:
        ends, each = _ends(history), self._seconds(history)
        spent = ends[-1] - ends[0] - sum(each.timings.get(STEP_SECONDS, 0) for each in history.own)
        last_stages = 2 * each.measuring  # The nearest miss and the pick are trained for longer.
        allowed = _OVERHEAD_SHARE * (self.seconds - ends[0]) - spent - last_stages
        shortest = FEWEST_STEPS * each.step  # Half of the time is kept for the last training.
        return min(
            allowed / max(1e-9, each.search + each.measuring), (self.seconds - ends[-1]) / 2 / shortest
        )

    def for_start(self, stage: Stage, epochs: float) -> Allowance:
        if settled := stage.manifest().timings.get(_SETTLED_EPOCHS):
            return Allowance(settled)
        now = stage.mark("training at")
        return Allowance(epochs, Deadline(now + _START_SHARE * (self.seconds - now), may_stretch=False))

    def for_stage(self, stage: Stage, share: float, later: int) -> Allowance:
        if settled := stage.manifest().timings.get(_SETTLED_EPOCHS):
            return Allowance(settled)
        history, now = stage.history(), stage.mark("training at")
        each, kept = self._seconds(history), self.held_back * (self.seconds - _ends(history)[0])
        seconds = share * (
            self.seconds - now - kept - each.measuring - later * (each.search + each.measuring)
        )
        steps = max(FEWEST_STEPS, seconds / each.step)
        return Allowance(steps / self.steps_per_epoch, Deadline(now + seconds), seconds <= 0 and share == 1)

    def for_fine_tuning(self, stage: Stage, epochs: float, later: int) -> Allowance:
        now = stage.mark("fine-tuning at")
        spare = 0 if later else self.seconds - now - self._seconds(stage.history()).measuring
        return Allowance(epochs, Deadline(now + max(_FINE_TUNING_SHARE * self.seconds, spare), False))

    def _seconds(self, history: History) -> Seconds:
        """As in the latest stage that has done such work."""
        found, ends = self.forecast, _ends(history)
        for stage, began, ended in zip(history.own, ends, ends[1:], strict=False):
            found = found._replace(measuring=stage.timings.get(MEASURING_SECONDS, found.measuring))
            if stage.chosen is not None and ended > began:
                trained = stage.timings.get(STEP_SECONDS, 0)
                found = found._replace(search=ended - began - trained - found.measuring)
            if stage.result and stage.result.epochs and (seconds := stage.timings.get(STEP_SECONDS)):
                found = found._replace(step=seconds / (stage.result.epochs * self.steps_per_epoch))
        return found


def _ends(history: History) -> list[float]:
    """When this budget's work after stage 0 began, and then when each of its stages ended."""
    began = 0 if history.first else history.manifests[0].timings.get(ENDED_AT, 0)
    return [began, *(each.timings.get(ENDED_AT, began) for each in history.own)]
