"""The seconds that each part of a run should take, from counts of its work and the machine's rates."""

import math
from dataclasses import dataclass
from functools import cached_property

from infoprune.moves import MOVES
from infoprune.moves.move import Work
from infoprune.structure.layers import find_layers

from ..method import Method
from ..steps.config import SearchConfig
from ..steps.cut import observed_count
from ..steps.price import trial_size
from .progress import Shares
from .rates import Rates

_USUAL_INT8_GAIN = 2.4
_GUARDED_SHARE = 0.55  # Of the cost, in a try under --max-drop.
_FIXED_IN_A_STEP = 0.2  # The share of a training step that no cut saves.
_SCORING_PASSES = 1.5
_TRIAL_PASSES = 0.7  # A trial starts at the block that it changes, where the model can be split.
_SMALLEST_ROUND = 48
_LANDINGS = 2.5
_TIMING_SECONDS = 2.5
_TABLE_PASSES = 500  # Of one sample.
_CHECKED_PASSES = 1100  # Of one sample, to calibrate and check an int8 file.
_TRIALS_PER_UNIT = 8  # To price again what follows a unit that goes.


@dataclass(frozen=True)
class Forecast:
    method: Method
    rates: Rates
    workers: int
    int8_gain: float = _USUAL_INT8_GAIN

    @cached_property
    def share(self) -> float:
        """Of the starting model's cost, which a cut model keeps."""
        target = self.method.target
        if math.isinf(target.amount):
            return _GUARDED_SHARE
        if target.kind == "speedup":
            return min(1, (self.int8_gain if self.method.clock.int8 else 1) / target.amount)
        return (
            1 - target.amount / max(len(self.method.score.units), 1)
            if target.kind == "units"
            else 1 / target.amount
        )

    def epoch(self, share: float, taught: bool) -> float:
        """With its validation."""
        trainer = self.method.recover.trainer
        step = self.rates.step * (_FIXED_IN_A_STEP + (1 - _FIXED_IN_A_STEP) * share)
        # In bf16 the teacher's pass is faster than the timed one, and still a third of a step.
        teacher = min(self.passes(len(trainer.feed)), trainer.steps_per_epoch * self.rates.step / 3)
        return trainer.steps_per_epoch * step + teacher * taught + self.validation(share)

    def validation(self, share: float) -> float:
        return share * self._held_out("val")

    def phases(self, stages: int, effort: float, start_epochs: float, epochs: float) -> Shares:
        """The seconds of each part of a run with so many cuts, and so many epochs of each training."""
        method, trainer, first = self.method, self.method.recover.trainer, self.method.target.first_cut
        fitted = min(len(trainer.feed), 50 * len(trainer.task.classes)) * (method.train.origin == "new head")
        found: Shares = {(0, "training"): self.passes(fitted) + start_epochs * self.epoch(1, False)}
        found[0, "measuring"] = self.measurement(1, False) + self.rates.quantise
        if first > 1:
            found[1, "measuring"] = self.quantising(1)
        for stage in range(first, first + stages):
            found[stage, "scoring"] = self.scoring(effort)
            found[stage, "pricing"] = self.search(effort) - self.scoring(effort)
            found[stage, "training"] = self.retraining(epochs) / stages
            found[stage, "measuring"] = self.measurement(self.share, method.clock.int8)
        if method.recover.shifting:
            found[first + stages, "training"] = self.retraining(epochs / max(1, stages))
            found[first + stages, "measuring"] = self.measurement(self.share, False)
        return found

    def planned(self, effort: float = 1) -> Shares:
        method = self.method
        return self.phases(method.target.stages, effort, method.train.epochs, method.recover.epochs)

    def retraining(self, epochs: float) -> float:
        taught, keeps = self.method.recover.trainer.settings.distill, self.method.recover.trainer.reads_texts
        first = min(1, epochs) if keeps else epochs
        return first * self.epoch(self.share, taught) + (epochs - first) * self.epoch(self.share, False)

    def scoring(self, effort: float) -> float:
        rounds, size = searched_with(self.method.score.settings, effort)
        return self.passes(rounds * min(size, len(self.method.score.feed)) * _SCORING_PASSES)

    def search(self, effort: float = 1) -> float:
        """Scoring, selection and the cut, for one stage."""
        method, rates, settings = self.method, self.rates, self.method.select.price.settings
        timing = rates.export + (1 + method.clock.int8) * 1.5 + rates.quantise * method.clock.int8
        landing = ((1 + _LANDINGS) * timing + _TABLE_PASSES * rates.forward) * (
            method.target.kind == "speedup"
        )
        if settings.select != "greedy":
            return self.scoring(effort) + landing
        trials = sum(each.trials for each in self._work)
        size = trial_size(min(searched_with(settings, effort)[1], len(method.score.feed)), round(trials))
        if method.target.only_units:
            trials += (
                _TRIALS_PER_UNIT * len(method.target.units) * (1 - self.share) / max(1, method.target.stages)
            )
        pricing = self.passes(trials * size * (1 if method.recover.trainer.reads_texts else _TRIAL_PASSES))
        return self.scoring(effort) + pricing + self._repairs() + landing

    def measurement(self, share: float, int8: bool) -> float:
        return self._evaluation(share) + (
            self.quantising(share) if int8 else self.rates.export + _TIMING_SECONDS
        )

    def quantising(self, share: float) -> float:
        """With both files timed, and the int8 one evaluated."""
        making = self.rates.export + 3 * self.rates.quantise + share * _CHECKED_PASSES * self.rates.forward
        return making + self._evaluation(share) / 2 + 2 * _TIMING_SECONDS

    def per_cut(self, effort: float) -> float:
        """All of a stage but its retraining."""
        return self.search(effort) + self.measurement(self.share, self.method.clock.int8)

    def passes(self, samples: float) -> float:
        return samples * self.rates.forward / self.workers

    def _evaluation(self, share: float) -> float:
        return share * sum(map(self._held_out, self.method.measure.feeds))

    def _held_out(self, split: str) -> float:
        feed, usual = self.method.measure.feeds[split], self.method.recover.trainer.feed.lengths
        if feed.lengths is None or usual is None:
            return self.passes(len(feed))
        return self.passes(feed.lengths.sum() / usual.mean())

    @cached_property
    def _work(self) -> list[Work]:
        method = self.method
        layers = list(find_layers(method.original, method.measure.task.graph).values())
        return [MOVES[name].work(len(method.score.units), layers) for name in method.score.settings.shrink]

    def _repairs(self) -> float:
        """Gathering moments and solving with them: once for all places, and again for the chosen half."""
        feed, graph = self.method.score.feed, self.method.measure.task.graph
        samples, rows, seconds_per_mac = *observed_count(feed), self.rates.forward / max(graph.macs, 1e6)
        if feed.lengths is not None:  # The graph is for the length that is timed.
            seconds_per_mac *= graph.ops[0].shape[1] / feed.lengths.mean()
        solved = [each for each in self._work if each.channels]
        macs = sum(
            rows * side**2 / self.workers + each.solving * side**3
            for each in solved
            for side in each.channels
        )
        return 1.5 * macs * seconds_per_mac + self.passes(samples * (bool(solved) + len(solved)))


def searched_with(config: SearchConfig, effort: float) -> tuple[int, int]:
    """The rounds and their size, for this share of the usual work."""
    size = min(config.round_size, max(_SMALLEST_ROUND, round(config.round_size * effort)))
    return max(1, round(config.rounds * effort**2)), size
