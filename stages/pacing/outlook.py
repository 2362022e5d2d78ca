"""What `infoprune plan` finds out: the speed-ups within reach, and how long the run would take."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from infoprune.backends import DEPLOYED, LANGUAGE_DEPLOYED
from infoprune.backends.clock import Clock
from infoprune.errors import InputError
from infoprune.forward.copying import copied
from infoprune.language.notes import is_causal
from infoprune.moves.attribution import plan_in_words
from infoprune.runs.records import INT8_ALONE
from infoprune.search.knapsack import choose_cut
from infoprune.search.landing import with_budget

from ..console import say
from ..method import Method
from ..steps.control import Control
from ..store.stage import Stage
from ..training.head import fit_head
from .forecast import Forecast

_STRIDES = (1.5, 2, 3, 5)  # Beyond the uncut model, in int8 if that is asked for.
_ROUND_SIZE = 48
_SAMPLES = 64
_HEAD_SAMPLES_PER_CLASS = 4


@dataclass(frozen=True)
class Reach:
    speedup: float  # As timed on the whole model, in int8 if that is asked for.
    moves: str
    loss: float  # In the estimator's units, before retraining.
    cuts: list[dict[str, Any]]


@dataclass(frozen=True)
class Outlook:
    folder: str
    options: list[Reach]
    int8_alone: float | None  # None if no installed runtime has int8.
    minutes: float
    is_upper_bound: bool  # Under --max-drop, whose climb may end sooner than the usual one that is counted.
    is_provisional: bool  # Stage 0 will train the model, and so change the prices.


def outlook(
    forecast: Forecast, first: Stage, speedup: float | None, minutes: float | None, spent: float
) -> Outlook:
    """Nothing is retrained, and the prices come from a small sample. `spent` is the time of the set-up."""
    method = forecast.method
    model, has_start, cut = copied(method.original), first.manifest().result is not None, method.cut
    if has_start:
        first.load_weights(model)
    elif method.train.origin == "new head":
        fit_head(model, method.measure.task.graph, cut.feed, cut.seed, first.workers, _HEAD_SAMPLES_PER_CLASS)
    alone = _int8_alone(method.clock, first)
    base = max(forecast.head_start, (alone or 1) * method.clock.int8)
    aims = {round(base * stride, 1) for stride in _STRIDES}
    if speedup:
        aims = aims - {min(aims, key=lambda aim: abs(aim - (speedup or 0)))} | {speedup}
    say("Pricing the moves")
    found = _within_reach(method, first, model, sorted(aims))
    return Outlook(
        str(first.folder.path),
        [
            each
            for each in found
            if not any(other.speedup > each.speedup and other.loss < each.loss for other in found)
        ],
        alone,
        minutes or (spent + forecast.planned) / 60,
        not method.climb.target.is_binding,
        not has_start and method.train.epochs > 0,
    )


def _within_reach(method: Method, stage: Stage, model: nn.Module, aims: list[float]) -> list[Reach]:
    """For each speed-up that the moves come near: the cuts, as timed once, and their price."""
    settings = method.select.price.settings
    settings = settings.model_copy(update={"round_size": min(settings.round_size, _ROUND_SIZE), "rounds": 1})
    price = replace(method.select.price, settings=settings, cutter=replace(method.cut, images=_SAMPLES))
    select = replace(method.select, price=price, target=replace(method.select.target, kind="speedup"))
    control = Control(select.clock, stage.folder, None)
    menu, _, now = select.offer(stage, model, None, control)
    forget = partial(stage.workers.on_first, partial(stage.folder.drop_progress, stage.number, "pricing"))
    forget()
    losses = price(stage, menu, lambda _: [])
    forget()
    found = []
    for rows in dict.fromkeys(
        tuple(choose_cut(losses, with_budget(menu, now / aim))) for aim in aims if aim > now
    ):
        if cuts := menu.cuts(rows):
            words, loss = plan_in_words(cuts, len(select.units)), float(losses[0, list(rows)].sum())
            found.append(
                Reach(select.gain(stage, model, None, 0, control, cuts), words, loss, list(map(asdict, cuts)))
            )
    return found


def _int8_alone(clock: Clock, first: Stage) -> float | None:
    if clock.backend.quantises:
        return first.timing(INT8_ALONE, clock.int8_alone)
    clock = clock.in_runtime(LANGUAGE_DEPLOYED if is_causal(clock.original) else DEPLOYED)
    try:
        clock.backend.check()
    except InputError:
        return None
    return first.timing(f"{INT8_ALONE}, in {clock.backend.title}", clock.int8_alone)
