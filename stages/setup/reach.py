"""From the settings to a target that is within reach."""

import math
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from infoprune.backends import BACKENDS, DEPLOYED, LANGUAGE_DEPLOYED
from infoprune.backends.clock import Clock
from infoprune.backends.generation_clock import GenerationClock
from infoprune.errors import InputError, NoisyTiming, RunError, counted, first_line, suggestion
from infoprune.forward.inputs import Inputs
from infoprune.forward.resizing import as_taken
from infoprune.moves import ALL_MOVES, CAUSAL_MOVES, MOVES
from infoprune.moves.plans import replay
from infoprune.moves.size import Margins, Size
from infoprune.quantise.shift import shift_layers
from infoprune.runs.records import GGUF_TYPES, Cut, Preprocessing, Run, Signature
from infoprune.search.costs import counted_costs
from infoprune.search.knapsack import choose_cut
from infoprune.search.landing import with_budget
from infoprune.search.options import Menu, moves_on, open_effects
from infoprune.search.protection import is_protected
from infoprune.structure.graph import Graph, record_graph
from infoprune.units import Unit

from ..config.settings import Config
from ..console import warn
from ..export.model_file import checked_export
from ..language.exporting import checked_gguf
from ..steps.config import ServingConfig
from ..steps.target import Target

NO_UNITS = "This model has no skip connections, so it has no units to remove."
_DEFAULT_CUT = 0.5


def check_kind(config: Config, is_language: bool) -> None:
    """Refuse the moves and the ways of serving that are for another kind of model, before any work."""
    serving, known, moves = config.serving, CAUSAL_MOVES if is_language else MOVES, config.search.shrink
    others = [name for name in moves if name not in known]
    if others and not (is_language and {*ALL_MOVES} <= {*moves} and {*others} <= {*ALL_MOVES}):
        raise InputError(
            f"--shrink {others[0]} is not for this kind of model. Its moves are {', '.join(known)}."
        )
    check_serving(serving, is_language)


def check_serving(serving: ServingConfig, is_language: bool) -> None:
    if not is_language and (serving.runtime == LANGUAGE_DEPLOYED or serving.quantize in GGUF_TYPES):
        raise InputError("llama.cpp and its quantisation are for causal language models.")
    if is_language and (
        serving.runtime not in ("torch", LANGUAGE_DEPLOYED) or serving.quantize in ("int8", "shift")
    ):
        raise InputError(
            "A language model is served by --runtime llama.cpp, with --quantize q8_0, q4_k_m or none; or by "
            "--runtime torch, with --quantize none."
        )
    if is_language and serving.latency_batch > 1:
        raise InputError("A language model is timed on one request at a time. Leave out --latency-batch.")
    if is_language:
        BACKENDS[serving.runtime]().check()


def clock_for(
    config: ServingConfig, model: nn.Module, example: Inputs, taken: Preprocessing | Signature | None = None
) -> Clock:
    usual = model, example, config.runtime, config.latency_batch, config.latency_threads
    clock = Clock(*usual, config.quantize == "int8")
    if request := getattr(taken, "generation", None):
        is_quantised = config.quantize in GGUF_TYPES
        kind = config.quantize if is_quantised else GGUF_TYPES[0]
        clock = GenerationClock(
            *usual, is_quantised, request.prompt_tokens, request.new_tokens, quantisation=kind
        )
    if clock.int8 and not clock.backend.quantises:
        raise InputError(
            f"--runtime {config.runtime} has no {config.quantize}, so it cannot go with that --quantize."
        )
    clock.backend.check()
    return clock


def make_target(
    config: Config, units: list[Unit], graph: Graph, policy: list[int] | None, clock: Clock
) -> Target:
    """Refuses some targets that are out of reach. `check_reach` does the slower checks."""
    given, keep, only_units = config.target, config.search.keep or (), config.search.shrink == ("depth",)
    if config.serving.quantize == "shift":
        _check_shift_layers(len(shift_layers(clock.original, graph)), config.serving.shift_layers)
    if given.remove == 0:
        return Target("units", 0, 0, [], max_drop=given.max_drop, starts_uncut=clock.int8)
    names = [*(unit.name for unit in units), *graph.calls, Size.place, Margins.place]
    for pattern in (each for each in keep if not any(is_protected(name, [each]) for name in names)):
        raise InputError(
            f"--keep {pattern} matches no unit or layer.{suggestion(pattern, names)} See `infoprune units`."
        )
    free = [unit.name for unit in units if unit.removable and not is_protected(unit.name, keep)]
    if only_units and not free and (not clock.int8 or given.remove):
        raise InputError(
            "Every unit is protected by --keep or cannot be removed, so the most that can go is 0 units. "
            "`infoprune units` gives the reasons."
            if units
            else f"{NO_UNITS} Try the other moves, with --shrink all."
        )
    if policy is not None:
        wanted = [unit.name for unit, kept in zip(units, policy, strict=True) if not kept]
        if refused := [name for name in wanted if name not in free]:
            raise InputError(f"--policy removes {refused[0]}, which is protected or cannot be removed.")
        free = wanted
    is_guarded, amount = given.max_drop is not None, 0.0
    # A counted target is one cut, which is where its readers look for the scores and the policy.
    stages = given.stages or (None if is_guarded or given.speedup else 1)
    if policy or given.remove:
        kind, amount = "units", given.remove or len(free)
        stages = stages and min(stages, int(amount))
    elif given.cut_params:
        kind, amount = "params", 1 / (1 - given.cut_params)
    elif given.speedup or (is_guarded and not given.cut_macs):
        kind, amount = "speedup", given.speedup or math.inf
    else:
        kind, amount = "macs", 1 / (1 - (given.cut_macs or _DEFAULT_CUT))
    return Target(
        kind,
        amount,
        stages,
        free,
        only_units,
        given.max_drop,
        clock.int8 and (is_guarded or not stages or bool(clock.teacher)),
    )


def _check_shift_layers(present: int, wanted: int | None) -> None:
    if present < (wanted or 1):
        raise InputError(
            f"The model has {counted(present, 'layer')} that --quantize shift can round"
            + (f", fewer than --shift-layers {wanted}." if wanted else ".")
        )


def can_export(clock: Clock, run: Run) -> bool:
    """Try the export before any training. A model that is timed as such a file is refused if it fails."""
    if run.generation:
        return _fits_its_runtime(clock)
    try:
        _ = clock.teacher and clock.reference
    except RunError as error:
        raise InputError(f"The teacher cannot be timed. {error} Give --runtime torch.") from error
    serving = clock if clock.backend.suffix else clock.in_runtime(DEPLOYED)
    try:
        serving.backend.check()
        content, _ = checked_export(clock.original, run, serving.backend)
    except InputError:  # Its packages are not installed, which `export` would say.
        return True
    except RunError as error:
        if serving is clock:
            raise InputError(f"{error} Time and serve it in PyTorch, with --runtime torch.") from error
        warn(f"{error} The result can be served only in PyTorch, through infoprune.load.")
        return False
    if clock.int8:
        serving.backend.quantised(content, serving.quantisation)
    return True


def _fits_its_runtime(clock: Clock) -> bool:
    try:
        return not clock.backend.suffix or bool(checked_gguf(clock.original, clock.backend))
    except RunError as error:
        raise InputError(f"{error} Time it in PyTorch, with --runtime torch --quantize none.") from error


def check_reach(target: Target, config: Config, clock: Clock) -> None:
    """Refuses a target beyond the deepest cut."""
    if target.stages == 0 or (target.only_units and not config.target.is_given):
        return  # The most that can go will do.
    model, example, search = clock.original, clock.example, config.search
    cuts, graph = [Cut.removing(target.units)], record_graph(model, example)
    if not target.only_units:
        moves, counted_in = (
            moves_on(model, example, search.shrink),
            "params" if target.kind == "params" else "macs",
        )
        menu = Menu(moves, open_effects(moves, search.keep or ()), counted_costs(graph, counted_in))
        if not menu.options and not clock.int8:
            raise InputError(
                f"--shrink {' '.join(search.shrink)} finds nothing to cut in this model"
                f"{' beside what --keep protects' if search.keep else ''}. `infoprune units` says why."
            )
        cuts = menu.cuts(choose_cut(np.ones((1, len(menu.options))), with_budget(menu, 0)))
    if not config.target.is_given or (target.kind == "units" and target.amount <= len(target.units)):
        return
    deepest = replay(model, cuts, example)
    left = record_graph(deepest, as_taken(deepest, example))
    most = most_that_can_go(graph, left.macs, left.params, len(target.units) if target.only_units else None)
    if target.kind == "speedup":
        if (speedup := _speedup(replace(clock), deepest)) < target.amount:
            raise InputError(
                f"The target is out of reach: the deepest cut is {speedup:.2f}× as fast "
                f"at a batch of {clock.batch}. {most}"
            )
    elif target.kind == "units" or getattr(left, target.kind) * target.amount > getattr(
        graph, target.kind
    ) * (1 + 1e-9):
        raise InputError(f"The target is out of reach. {most}")


def _speedup(clock: Clock, model: nn.Module) -> float:
    """Under noise the top of the interval, so that noise refuses no target.

    The clock must be a copy: the run's own may not keep the weights from before stage 0.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NoisyTiming)
        timings = map(clock.against_reference, clock.forms(model))
        return max(timing.interval[1] if timing.is_noisy else timing.speedup for timing in timings)


def most_that_can_go(whole: Graph, macs_left: int, params_left: int, units: int | None) -> str:
    macs, params = (
        math.floor(1000 * (total - left) / max(total, 1)) / 10
        for left, total in ((macs_left, whole.macs), (params_left, whole.params))
    )
    what = "" if units is None else f"{counted(units, 'unit')}: "
    return f"The most that can go is {what}{macs}% of the MACs and {params}% of the parameters."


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
