"""From the settings to a target that is within reach."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from torch import nn

from infoprune.errors import InputError, NoisyTiming, first_line, suggestion
from infoprune.forward.resizing import as_taken
from infoprune.moves.depth import Depth
from infoprune.moves.plans import replay
from infoprune.moves.size import CANDIDATES
from infoprune.quantise.shift import shift_layers
from infoprune.runtimes.onnx_cuda import check_provider
from infoprune.runtimes.timing import Clock
from infoprune.search.knapsack import Knapsack
from infoprune.search.options import Menu, counted_costs, moves_on, open_effects
from infoprune.structure.branches import Structure
from infoprune.structure.graph import record_graph
from infoprune.units import Unit

from ..config.forms import is_protected
from ..config.settings import Config
from ..console import counted
from ..steps.stopwatch import Stopwatch
from ..steps.target import CostTarget, Target, UnitTarget

NO_UNITS = "This model has no skip connections, so it has no units to remove."
_DEFAULT_CUT = 0.5


def clock_for(config: Config) -> Clock:
    if config.runtime == "onnx-cuda":
        check_provider()
    return Clock(config.runtime, config.latency_batch, config.latency_threads)


def make_target(config: Config, units: list[Unit], move: Depth, policy: list[int] | None) -> Target:
    """Refuses some targets that are out of reach. `check_reach` does the slower checks."""
    clock = clock_for(config)
    stopwatch = Stopwatch(clock, move.model, move.example, config.quantize == "int8")
    if config.quantize == "shift":
        _check_shift_layers(len(shift_layers(move.model, move.structure.graph)), config.shift_layers)
    if config.remove == 0:
        return CostTarget("macs", 1, 0, stopwatch, starts_uncut=stopwatch.int8)
    if not config.mixes_moves:
        return _unit_target(config, units, move, policy, stopwatch)
    _check_patterns(
        config.keep or (),
        [*(unit.name for unit in units), *move.structure.graph.calls, *CANDIDATES],
        "unit or layer",
    )
    guarded = config.max_drop is not None
    if config.cut_params:
        kind, factor = "params", 1 / (1 - config.cut_params)
    elif config.speedup or (guarded and not config.cut_macs):
        kind, factor = "speedup", config.speedup or math.inf
    else:
        kind, factor = "macs", 1 / (1 - (config.cut_macs or _DEFAULT_CUT))
    return CostTarget(kind, factor, _stages(config), stopwatch, guarded, guarded and stopwatch.int8)


def _unit_target(
    config: Config, units: list[Unit], move: Depth, policy: list[int] | None, stopwatch: Stopwatch
) -> Target:
    candidates, structure = _candidates(config, units), move.structure
    graph, most = structure.graph, structure.saving(candidates)
    if policy is not None:
        wanted = [unit.name for unit, kept in zip(units, policy, strict=True) if not kept]
        if refused := [name for name in wanted if name not in candidates]:
            raise InputError(f"--policy removes {refused[0]}, which is protected or cannot be removed.")
        kind, amount, candidates = "units", float(len(wanted)), wanted
    elif config.remove:
        kind, amount = "units", config.remove
    elif config.cut_params:
        kind, amount = "params", config.cut_params * graph.params
    elif config.speedup:
        kind, amount = "speedup", config.speedup
    elif config.cut_macs:
        kind, amount = "macs", config.cut_macs * graph.macs
    elif config.max_drop is None and most.macs > _DEFAULT_CUT * graph.macs:
        kind, amount = "macs", _DEFAULT_CUT * graph.macs
    else:
        kind, amount = "units", len(candidates)
    if amount > {"units": len(candidates), "speedup": math.inf, **most._asdict()}[kind]:
        raise InputError(f"The target is out of reach. {deepest_cut(structure, candidates)}")
    stages = _stages(config)
    stages = min(stages, int(amount) if kind == "units" else len(candidates))
    return UnitTarget(kind, amount, stages, stopwatch, candidates, move)


def _stages(config: Config) -> int:
    return config.stages or (1 if config.max_drop is None else 5)


def _check_shift_layers(present: int, wanted: int | None) -> None:
    if present < (wanted or 1):
        raise InputError(
            f"The model has {counted(present, 'layer')} that --quantize shift can round"
            + (f", fewer than --shift-layers {wanted}." if wanted else ".")
        )


def check_reach(target: Target, config: Config) -> None:
    """Refuses a model that the runtime cannot take, and a target beyond the deepest cut."""
    stopwatch = replace(target.stopwatch)  # The run's own must not keep the weights from before stage 0.
    _ = stopwatch.start
    if isinstance(target, CostTarget):
        _check_deepest_mix(target, stopwatch, config)
    elif isinstance(target, UnitTarget) and target.kind == "speedup":
        most = _speedup(stopwatch, target.move.apply(target.candidates))
        if most < target.amount:
            raise InputError(
                f"{_too_slow(most, stopwatch)} {deepest_cut(target.move.structure, target.candidates)}"
            )


def _too_slow(most: float, stopwatch: Stopwatch) -> str:
    batch = stopwatch.clock.batch
    return f"The target is out of reach: the deepest cut is {most:.2f}× as fast at a batch of {batch}."


def _speedup(stopwatch: Stopwatch, model: nn.Module) -> float:
    """Under noise the top of the interval, so that noise refuses no target."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NoisyTiming)
        return max(
            timing.interval[1] if timing.is_noisy else timing.speedup for timing in stopwatch.timings(model)
        )


def _check_deepest_mix(target: CostTarget, stopwatch: Stopwatch, config: Config) -> None:
    if not target.stages:
        return
    model, example, kind = stopwatch.original, stopwatch.example, target.kind.replace("speedup", "macs")
    moves = moves_on(model, example, config.shrink)
    graph = next(iter(moves.values())).structure.graph
    menu = Menu(
        moves,
        open_effects(moves, partial(is_protected, patterns=config.keep or ())),
        counted_costs(graph, kind),
    )
    if not menu.places and not stopwatch.int8:
        raise InputError(
            f"--shrink {' '.join(config.shrink)} finds nothing to cut in this model"
            f"{' beside what --keep protects' if config.keep else ''}. `infoprune units` gives the reasons."
        )
    if not (config.speedup or config.cut_macs or config.cut_params):
        return  # The most that can go will do.
    deepest = replay(model, menu.cuts(Knapsack(menu, dict.fromkeys(menu.factors, 1.0)).cheapest(0)), example)
    if target.kind == "speedup":
        if (most := _speedup(stopwatch, deepest)) < target.amount:
            raise InputError(_too_slow(most, stopwatch))
    elif (
        left := getattr(record_graph(deepest, as_taken(deepest, example)), kind) / getattr(graph, kind)
    ) > 1 / target.amount:
        what = "MACs" if kind == "macs" else "parameters"
        percent = math.floor(1000 * (1 - left)) / 10
        raise InputError(f"The target is out of reach. The most that can go is {percent}% of the {what}.")


def _check_patterns(patterns: Sequence[str], names: list[str], what: str) -> None:
    for pattern in patterns:
        if not any(is_protected(name, [pattern]) for name in names):
            raise InputError(
                f"--keep {pattern} matches no {what}.{suggestion(pattern, names)} See `infoprune units`."
            )


def deepest_cut(structure: Structure, names: list[str]) -> str:
    most, graph = structure.saving(names), structure.graph
    macs, params = (
        math.floor(1000 * part / max(whole, 1)) / 10
        for part, whole in zip(most, (graph.macs, graph.params), strict=True)
    )
    units = counted(len(names), "unit")
    return f"The most that can go is {units}: {macs}% of the MACs and {params}% of the parameters."


def _candidates(config: Config, units: list[Unit]) -> list[str]:
    if not units:
        raise InputError(f"{NO_UNITS} Try the other moves, with --shrink all.")
    _check_patterns(config.keep or (), [unit.name for unit in units], "unit")
    candidates = [
        unit.name for unit in units if unit.removable and not is_protected(unit.name, config.keep or ())
    ]
    if not candidates:
        raise InputError(
            "Every unit is protected by --keep or cannot be removed, so the most that can go is 0 units. "
            "`infoprune units` gives the reasons."
        )
    return candidates


def read_policy(path: Path, count: int) -> list[int]:
    try:
        policy = np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"--policy {path} is not a readable .npy file ({first_line(error)}).") from error
    if getattr(policy, "shape", None) != (count,) or not np.isin(policy, (0, 1)).all():
        raise InputError(
            f"--policy {path} must hold a 1 (keep) or 0 (remove) for each of the model's {count} units; "
            f"it has shape {getattr(policy, 'shape', None)}."
        )
    if policy.all():
        raise InputError(f"--policy {path} keeps every unit. Mark those to remove with 0.")
    return policy.astype(int).tolist()
