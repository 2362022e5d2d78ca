"""The seconds that each part of a run should take, from counts of its work and the machine's rates."""

import math
from dataclasses import dataclass
from functools import cached_property

from infoprune.moves.rank import widens
from infoprune.structure.layers import Layer, find_layers

from ..config.settings import Config
from ..method import Method
from ..steps.cutting import observed_count
from ..steps.search import trial_size
from ..steps.target import CostTarget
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
_SOLVING = {"rank": 14, "width": 8}  # MACs that take as long as solving for a layer, per cubed channel.


@dataclass(frozen=True)
class Forecast:
    method: Method
    config: Config
    rates: Rates
    workers: int
    int8_gain: float = _USUAL_INT8_GAIN

    @cached_property
    def share(self) -> float:
        """Of the starting model's cost, which a cut model keeps."""
        target, graph = self.method.target, self.method.recovery.structure.graph
        if math.isinf(target.amount):
            return _GUARDED_SHARE
        if target.kind == "speedup":
            return min(1, (self.int8_gain if target.stopwatch.int8 else 1) / target.amount)
        if isinstance(target, CostTarget):
            return 1 / target.amount
        whole = len(self.method.score.units) if target.kind == "units" else getattr(graph, target.kind)
        return 1 - target.amount / max(whole, 1)

    def epoch(self, share: float, taught: bool) -> float:
        """With its validation."""
        trainer = self.method.recovery.trainer
        step = self.rates.step * (_FIXED_IN_A_STEP + (1 - _FIXED_IN_A_STEP) * share)
        # In bf16 the teacher's pass is faster than the timed one, and still a third of a step.
        teacher = min(self.passes(len(trainer.feed)), trainer.steps_per_epoch * self.rates.step / 3)
        return trainer.steps_per_epoch * step + teacher * taught + self.validation(share)

    def validation(self, share: float) -> float:
        return share * self._held_out("val")

    def start(self, epochs: float) -> float:
        """Stage 0's training."""
        recovery = self.method.recovery
        fitted = min(len(recovery.trainer.feed), 50 * len(recovery.trainer.task.classes))
        return self.passes(fitted * (recovery.origin == "new head")) + epochs * self.epoch(1, False)

    def retraining(self, epochs: float) -> float:
        taught, keeps = self.config.distill, self.method.recovery.trainer.reads_texts
        first = min(1, epochs) if keeps else epochs
        return first * self.epoch(self.share, taught) + (epochs - first) * self.epoch(self.share, False)

    def search(self, effort: float = 1) -> float:
        """Scoring, selection and the cut, for one stage."""
        rounds, size = searched_with(self.config, effort)
        size = min(size, len(self.method.score.feed))
        scoring = self.passes(rounds * size * _SCORING_PASSES)
        units, target, rates = len(self.method.score.units), self.method.target, self.rates
        timing = rates.export + (1 + target.stopwatch.int8) * 1.5 + rates.quantise * target.stopwatch.int8
        if not isinstance(target, CostTarget):
            removed = units * (1 - self.share) / target.stages
            trials = (units + 7 * removed) * (self.config.select == "greedy" and not self.config.policy)
            timings = removed if target.kind == "speedup" else 0
            return scoring + self.passes(trials * size * _TRIAL_PASSES) + timings * timing
        counts = {"depth": units, "width": units, "rank": 0.85 * len(self._layers), "size": 10}
        trials = sum(counts[move] for move in self.config.shrink)
        whole = self.method.recovery.trainer.reads_texts
        pricing = self.passes(trials * trial_size(size, round(trials)) * (1 if whole else _TRIAL_PASSES))
        landing = (1 + _LANDINGS) * timing + _TABLE_PASSES * rates.forward
        return scoring + pricing + self._repairs() + landing * (target.kind == "speedup")

    def measurement(self, share: float, int8: bool) -> float:
        return self._evaluation(share) + (
            self.quantising(share) if int8 else self.rates.export + _TIMING_SECONDS
        )

    def quantising(self, share: float) -> float:
        """With both files timed, and the int8 one evaluated."""
        making = self.rates.export + 3 * self.rates.quantise + share * _CHECKED_PASSES * self.rates.forward
        return making + self._evaluation(share) / 2 + 2 * _TIMING_SECONDS

    def before_cuts(self) -> float:
        """All but training, until the first search."""
        uncut = self.quantising(1) if self.method.target.first_cut > 1 else 0
        return self.start(0) + self.measurement(1, False) + self.rates.quantise + uncut

    def per_cut(self, effort: float) -> float:
        """All of a stage but its retraining."""
        return self.search(effort) + self.measurement(self.share, self.method.target.stopwatch.int8)

    def whole(self) -> float:
        recovery, stages = self.method.recovery, self.method.target.stages
        shifting = recovery.shifting.epochs if recovery.shifting else None
        ending = 0 if shifting is None else self.retraining(shifting) + self.measurement(self.share, False)
        training = recovery.start_epochs * self.epoch(1, False)
        training += self.retraining(recovery.epochs) if stages else 0
        return self.before_cuts() + training + stages * self.per_cut(1) + ending

    def passes(self, samples: float) -> float:
        return samples * self.rates.forward / self.workers

    def _evaluation(self, share: float) -> float:
        return share * sum(map(self._held_out, self.method.measure.feeds))

    def _held_out(self, split: str) -> float:
        feed, usual = self.method.measure.feeds[split], self.method.recovery.trainer.feed.lengths
        if feed.lengths is None or usual is None:
            return self.passes(len(feed))
        return self.passes(feed.lengths.sum() / usual.mean())

    @cached_property
    def _layers(self) -> list[Layer]:
        recovery = self.method.recovery
        return list(find_layers(recovery.original, recovery.structure.graph).values())

    def _repairs(self) -> float:
        """Gathering moments and solving with them: once for all places, and again for the chosen half."""
        feed, graph = self.method.score.feed, self.method.recovery.structure.graph
        samples, rows, seconds_per_mac = *observed_count(feed), self.rates.forward / max(graph.macs, 1e6)
        if feed.lengths is not None:  # The graph is for the length that is timed.
            seconds_per_mac *= graph.ops[0].shape[1] / feed.lengths.mean()
        sides = {
            "rank": [each.inputs if widens(each) else each.outputs for each in self._layers],
            "width": [each.inputs for each in self._layers],
        }
        moves = [move for move in self.config.shrink if move in sides]
        macs = sum(
            rows * side**2 / self.workers + _SOLVING[move] * side**3 for move in moves for side in sides[move]
        )
        return 1.5 * macs * seconds_per_mac + self.passes(samples * (bool(moves) + len(moves)))


def searched_with(config: Config, effort: float) -> tuple[int, int]:
    """The rounds and their size, for this share of the usual work."""
    size = min(config.round_size, max(_SMALLEST_ROUND, round(config.round_size * effort)))
    return max(1, round(config.rounds * effort**2)), size
