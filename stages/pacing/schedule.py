"""Before a run's work: its rates, its budget, and the shares of its progress bar."""

import time
from dataclasses import replace

from infoprune.runs.records import INT8_ALONE

from ..config.settings import Config
from ..method import Method
from ..store.stage import Stage
from .budget import Allotment, allot, budget_for, keys_for, within_budget
from .forecast import Forecast
from .progress import Overall
from .rates import KEYS, Rates, measured_rates, usual_rates


def decided(method: Method, config: Config, first: Stage, began: float, measure: bool) -> dict[str, float]:
    """Stage 0's timings, with the rates and the budget's allotment. Nothing is written yet."""
    timings = dict(first.manifest().timings)
    if (measure or config.run.minutes) and not timings.keys() >= set(KEYS):
        rates = first.workers.on_first(lambda: measured_rates(method.recover, method.clock, first))
        timings |= zip(KEYS, rates, strict=True)
    if (minutes := config.run.minutes) and not timings.keys() >= set(keys_for(config)):
        forecast = forecast_for(method, timings, first.workers.count)
        allotment = first.workers.on_first(lambda: allot(forecast, config, minutes, time.monotonic() - began))
        timings |= zip(keys_for(config), allotment, strict=True)
    return timings


def forecast_for(method: Method, timings: dict[str, float], workers: int) -> Forecast:
    is_measured = timings.keys() >= set(KEYS)
    usual = usual_rates(method.recover, method.clock, workers)
    forecast = Forecast(method, Rates(*(timings[key] for key in KEYS)) if is_measured else usual, workers)
    return replace(forecast, int8_gain=timings[INT8_ALONE]) if INT8_ALONE in timings else forecast


def paced(method: Method, config: Config, first: Stage, began: float) -> tuple[Method, Overall]:
    timings = first.manifest().timings
    forecast = forecast_for(method, timings, first.workers.count)
    if not config.run.minutes:
        return method, Overall(forecast.planned())
    allotment = Allotment(*(timings[key] for key in keys_for(config)))
    budget = budget_for(forecast, config.run.minutes, allotment, began, first)
    method = within_budget(budget, first)
    shares = replace(forecast, method=method).planned(allotment.effort)
    # Only retraining stretches to fill a budget.
    return method, Overall(shares, budget.began + budget.seconds if method.target.stages else 0)
