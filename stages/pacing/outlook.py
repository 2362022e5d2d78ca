"""What `infoprune plan` finds out: the speed-ups within reach, and how long the run would take."""

from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from typing import Any

from infoprune.forward.copying import copied
from infoprune.saved.records import INT8_ALONE

from ..config.settings import Config
from ..console import say
from ..method import Method
from ..report.moves import plan_in_words
from ..steps.cutting import Cutter
from ..steps.search import Search
from ..steps.stopwatch import Stopwatch
from ..steps.target import CostTarget
from ..store.stage import Stage
from ..training.head import fit_head
from .schedule import forecast_for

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
    int8_alone: float | None  # In ONNX Runtime. None if that is not installed.
    minutes: float
    is_upper_bound: bool  # The tries under --max-drop may end sooner.
    is_provisional: bool  # Stage 0 will train the model, and so change the prices.


def outlook(method: Method, config: Config, first: Stage, spent: float) -> Outlook:
    """Nothing is retrained, and the prices come from a small sample. `spent` is the time of the set-up."""
    recovery, stopwatch, feed = method.recovery, method.target.stopwatch, method.score.feed
    model, has_start = copied(method.original), first.manifest().result is not None
    if has_start:
        first.load_weights(model)
    elif recovery.origin == "new head":
        fit_head(model, recovery.structure.graph, feed, config.seed, first.workers, _HEAD_SAMPLES_PER_CLASS)
    alone = _int8_alone(stopwatch, first)
    base = max(1, alone or 1) if stopwatch.int8 else 1
    aims = {round(base * stride, 1) for stride in _STRIDES}
    if config.speedup:
        aims = aims - {min(aims, key=lambda aim: abs(aim - (config.speedup or 0)))} | {config.speedup}
    say("Pricing the moves")
    settings = config.model_copy(update={"round_size": min(config.round_size, _ROUND_SIZE)})
    cutter, target = Cutter(config.seed, feed, _SAMPLES), CostTarget("speedup", 1, 1, stopwatch)
    found = Search(settings, config.seed, cutter, method.score.units, target).preview(
        first, model, sorted(aims)
    )
    options = [
        Reach(speedup, plan_in_words(cuts, len(method.score.units)), loss, list(map(asdict, cuts)))
        for cuts, speedup, loss in found
        if not any(other > speedup and price < loss for _, other, price in found)
    ]
    forecast = forecast_for(method, config, first.manifest().timings, first.workers.count)
    return Outlook(
        str(first.folder.path),
        options,
        alone,
        config.minutes or (spent + forecast.whole()) / 60,
        config.max_drop is not None,
        not has_start and recovery.start_epochs > 0,
    )


def _int8_alone(stopwatch: Stopwatch, first: Stage) -> float | None:
    if stopwatch.clock.runtime == "onnx":
        return first.timing(INT8_ALONE, stopwatch.int8_alone)
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        return None
    in_onnx = replace(stopwatch, clock=replace(stopwatch.clock, runtime="onnx"))
    return first.timing(f"{INT8_ALONE}, in ONNX Runtime", in_onnx.int8_alone)
