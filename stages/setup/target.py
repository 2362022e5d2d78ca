"""From the settings to a target that is within reach."""

import math
from pathlib import Path

import numpy as np

from infoprune.errors import InputError, first_line, suggestion
from infoprune.moves.depth import Depth
from infoprune.runtimes import RUNTIMES
from infoprune.runtimes.timing import Clock
from infoprune.structure.branches import Structure
from infoprune.units import Unit

from ..config.forms import is_protected
from ..config.settings import Config
from ..console import counted
from ..steps.target import Target

NO_UNITS = "This model has no skip connections, so it has no units to remove."
_DEFAULT_CUT = 0.5


def make_target(config: Config, units: list[Unit], move: Depth, policy: list[int] | None) -> Target:
    """Refuses a target that is out of reach; a speed-up is checked later, by timing."""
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
    stages = config.stages or (1 if config.max_drop is None else 5)
    stages = min(stages, int(amount) if kind == "units" else len(candidates))
    clock = Clock(config.runtime, config.latency_batch, config.latency_threads)
    return Target(kind, amount, stages, candidates, move, clock)


def check_clock(target: Target) -> None:
    """Refuses a model that the runtime cannot take, and a speed-up that is out of reach."""
    RUNTIMES[target.clock.runtime].write(target.move.model.eval(), target.move.example, {})
    if target.kind == "speedup" and (most := target.speedup(target.candidates)) < target.amount:
        raise InputError(
            f"The target is out of reach: the deepest cut is {most:.2f}× as fast at a batch of "
            f"{target.clock.batch}. {deepest_cut(target.move.structure, target.candidates)}"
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
        raise InputError(NO_UNITS)
    names = [unit.name for unit in units]
    protected: set[str] = set()
    for pattern in config.keep or ():
        matches = {name for name in names if is_protected(name, [pattern])}
        if not matches:
            raise InputError(
                f"--keep {pattern} matches no unit.{suggestion(pattern, names)} See `infoprune units`."
            )
        protected |= matches
    candidates = [unit.name for unit in units if unit.removable and unit.name not in protected]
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
