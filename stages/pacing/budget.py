"""`--minutes`: fitting a run into a time. Each decision is stored, so a resumed run makes the same."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from infoprune.errors import InputError, counted
from infoprune.runs.reader import seal_of

from ..config.forms import FIELDS, as_record
from ..config.settings import Config
from ..console import say
from ..method import Method
from ..store.stage import Stage
from .forecast import Forecast, searched_with

_FEWEST_STEPS = 20  # For a training to be worth its set-up.
_EFFORTS = (1.0, 0.5, 0.25)
# Of the time, alone and with the measuring. A longer search is made on fewer samples, or in fewer tries.
_SEARCH_SHARE, _MEASURED_SEARCH_SHARE = 0.2, 0.3
_START_SHARE = 0.3  # Of the time for training.
_REPORT_SECONDS = 2.0
_SHAPING = ("stage 0 training", "scoring", "selection")
_ENDS_AT = "budget: ends at"


class Allotment(NamedTuple):
    start_epochs: float
    epochs: float  # As forecast. Each stage settles its own.
    stages: float
    effort: float


def keys_for(config: Config) -> list[str]:
    """An allotment holds for one target and search."""
    shaping = {
        name: value for name, value in as_record(config).items() if FIELDS[name]["used_by"] in _SHAPING
    }
    return [f"budget {seal_of(shaping)[:8]}: {name}" for name in Allotment._fields]


def allot(forecast: Forecast, config: Config, minutes: float, spent: float) -> Allotment:
    usual, recovery, target = forecast.method.train.epochs, forecast.method.recover, forecast.method.target
    seconds, fewest = 60 * minutes, _FEWEST_STEPS / recovery.trainer.steps_per_epoch
    is_free = target.is_guarded and config.target.stages is None
    choices = [
        (stages, effort)
        for stages in range(target.stages, 0 if is_free else target.stages - 1, -1)
        for effort in _EFFORTS
    ]

    def fits(stages: int, effort: float) -> bool:
        needed = forecast.search(effort) / _SEARCH_SHARE, forecast.per_cut(effort) / _MEASURED_SEARCH_SHARE
        return stages * max(needed) <= seconds

    stages, effort = next((each for each in choices if fits(*each)), choices[-1])
    trainings = stages + bool(recovery.shifting)
    fixed = spent + sum(forecast.phases(stages, effort, 0, 0).values()) + _REPORT_SECONDS
    full_epoch = forecast.epoch(1, False)
    least_start = min(fewest, usual) if config.training.train_epochs is None else usual
    if (least := fixed + least_start * full_epoch + trainings * forecast.retraining(fewest)) > seconds:
        enough = math.ceil(1.2 * least / 6) / 10  # With room for the next measurement to differ.
        raise InputError(
            f"--minutes {minutes:g} is too short for this run here. Give it at least {enough:g}."
        )
    allowed = (_START_SHARE if trainings else 1) * (seconds - fixed) / full_epoch
    start = min(usual, max(least_start, round(allowed, 2)))
    epochs = (seconds - fixed - start * full_epoch) / forecast.retraining(1)
    return Allotment(start, round(epochs, 2), stages, effort)


def budget_for(
    forecast: Forecast, minutes: float, allotment: Allotment, began: float, first: Stage
) -> "Budget":
    """`began` is when this process took up the run."""
    finished = first.workers.on_first(first.folder.results)
    before = 0.0
    if finished:  # Only a stage that retrains has noted when it would end.
        forecast_end = sum(forecast.phases(0, 1, finished[0].epochs, 0).values())
        before = first.numbered(len(finished) - 1).manifest().timings.get(_ENDS_AT, forecast_end)
    return Budget(forecast, 60 * minutes, began - before, allotment)


def within_budget(budget: "Budget", first: Stage) -> Method:
    """The method with its schedules and search fitted."""
    forecast, allotment = budget.forecast, budget.allotment
    method, train, speed = forecast.method, forecast.method.train, forecast.method.measure.speed
    target, price = replace(method.target, stages=int(allotment.stages)), method.select.price
    rounds, size = searched_with(price.settings, allotment.effort)
    scored = price.settings.model_copy(update={"rounds": rounds, "round_size": size})
    price = replace(price, settings=price.settings.model_copy(update={"round_size": size}))
    recover = replace(method.recover, target=target, epochs=allotment.epochs, epochs_in_time=budget.epochs)
    if train.epochs:  # Once stage 0 has begun, another --minutes must not change it.
        train = replace(train, epochs=first.timing("budget: epochs", lambda: allotment.start_epochs))
    speed = replace(
        speed, target=target, quantise=speed.quantise and replace(speed.quantise, recovery=recover)
    )
    return replace(
        method,
        target=target,
        train=train,
        score=replace(method.score, settings=scored),
        select=replace(method.select, price=price, target=target),
        recover=recover,
        measure=replace(method.measure, speed=speed),
    )


@dataclass(frozen=True)
class Budget:
    forecast: Forecast
    seconds: float
    began: float  # On `time.monotonic`, as if the run had never stopped.
    allotment: Allotment

    def epochs(self, stage: Stage, later: int, step_seconds: Callable[[], tuple[float, float]]) -> float:
        """This stage's part of the time left, where `later` more will train. The step is timed now."""
        forecast, trainer = self.forecast, self.forecast.method.recover.trainer

        def settle() -> list[float]:
            first, again = (
                each * trainer.steps_per_epoch + forecast.validation(forecast.share)
                for each in step_seconds()
            )
            ending = forecast.measurement(forecast.share, forecast.method.clock.int8)
            spent = time.monotonic() - self.began
            cuts = later * forecast.per_cut(self.allotment.effort)
            left = self.seconds - spent - ending - cuts - _REPORT_SECONDS
            own = max(0, left) / (1 + later)
            epochs = own / first if own <= first else 1 + (own - first) / again
            return [round(max(epochs, _FEWEST_STEPS / trainer.steps_per_epoch), 3), spent + own + ending]

        epochs, _ = stage.timings(["budget: epochs", _ENDS_AT], settle)
        say(f"Stage {stage.number}: --minutes leaves {counted(round(epochs, 2), 'epoch')}")
        return epochs
