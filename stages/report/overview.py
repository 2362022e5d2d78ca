"""A run's status and stages, for `inspect`, the report and the closing table."""

import math
import shlex
from dataclasses import dataclass

import numpy as np

from infoprune.saved.records import Result, Run, Status, Summary, last_held

from ..config.forms import flag
from ..console import count, counted, figure, table
from ..store.folder import RunFolder
from .moves import plan_in_words, quantisation_in_words

_COLLAPSED_SHARE = 0.25  # Of the starting model's lead over chance.
_MOST_NEIGHBOURS_LOST = 50  # In percent. Neighbours are close calls, so many change with little harm.


@dataclass(frozen=True)
class Change:
    """From stage 0 to the result."""

    split: str
    images: int  # Or other samples.
    top1: float  # Or agreement.
    standard_error: float  # Of paired differences: both models saw the same images.
    speedup: float
    macs_cut: float
    params_cut: float


@dataclass(frozen=True)
class Overview:
    folder: str
    status: Status
    message: str | None
    next: str | None  # The work that comes next, unless the run has finished.
    result_stage: int | None
    latency_batch: int
    clock: str  # Where latency was timed, in words.
    unit_count: int
    stages: list[Result]
    change: Change | None
    collapse: str | None  # A warning, if the result has lost much of what the model knew.
    notes: list[str]  # On the result: its moves, its quantisation, and a target that it falls short of.
    file: str | None  # The result as it is to be served, if the run made such a file.
    metric: str
    noun: str

    @property
    def stage_columns(self) -> tuple[str, ...]:
        measured = (f"{split} {self.metric}" for split in ("val", "test"))
        return "stage", "units", "MACs", "params", *measured, "latency ms", "speed-up", ""

    def stage_cells(self) -> list[tuple[object, ...]]:
        return [self._cells(stage) for stage in self.stages]

    def _cells(self, stage: Result) -> tuple[object, ...]:
        # A pruned model is timed in turns with the original, whose time then stands beside it.
        beside = f" of {stage.latency_ms * stage.speedup:.2f}" if stage.stage else ""
        mark = "result" if stage.stage == self.result_stage and self.next is None else ""
        return (
            stage.stage,
            self.unit_count - len(stage.removed),
            count(stage.macs),
            count(stage.params),
            figure(stage.val_top1, ".2f"),
            figure(stage.test_top1, ".2f"),
            f"{stage.latency_ms:.2f}{beside}",
            f"{stage.speedup:.2f}×",
            f"{mark}, collapsed" if mark and self.collapse else mark if stage.held else "past --max-drop",
        )


def overview(folder: RunFolder, status: Status | None = None) -> Overview:
    run, results, chosen = folder.run(), folder.all_results(), folder.result_stage()
    summary = Summary(status) if status else folder.summary()
    if summary.status == "running" and not folder.is_being_written():
        summary = Summary("interrupted")
    served = chosen and folder.has(chosen, "model.onnx")
    return Overview(
        folder=str(folder.path),
        status=summary.status,
        message=summary.message,
        next=None if summary.status == "finished" else _next_work(folder, len(results)),
        result_stage=chosen,
        latency_batch=run.config["latency_batch"],
        clock=_clock(run),
        unit_count=len(run.units),
        stages=results,
        change=_change(folder, results[0], results[chosen]) if chosen else None,
        collapse=_collapse(run, results[0], results[chosen]) if chosen else None,
        notes=_notes(folder, results, summary.status == "finished") if chosen else [],
        file=str(folder.stage_path(chosen) / "model.onnx") if chosen and served else None,
        metric=run.metric,
        noun=run.noun,
    )


def _notes(folder: RunFolder, results: list[Result], is_finished: bool) -> list[str]:
    run, start, result = folder.run(), results[0], last_held(results)
    plan, config = folder.plan(result), run.config
    notes = [quantisation_in_words(result, start)]
    if any(cut.move != "depth" for cut in plan):
        notes.insert(0, f"The moves: {plan_in_words(plan, len(run.units))}.")
    if config.get("quantize") == "int8" and not result.int8:
        notes.append("int8 was no faster for this model on this machine, so the file is float32.")
    if results[-1].shift and not results[-1].held:
        notes.append(
            "Rounding to powers of two went past --max-drop, so the result's weights are not rounded."
        )
    reached = {
        "speedup": result.speedup,
        "cut_macs": 1 - result.macs / max(1, start.macs),
        "cut_params": 1 - result.params / start.params,
    }
    for name in reached if is_finished else ():
        if config[name] and reached[name] < config[name] - 1e-9:
            notes.append(f"The result falls short of {flag(name)} {config[name]:g}, at {reached[name]:.3g}.")
    return [note for note in notes if note]


def _clock(run: Run) -> str:
    threads = run.config.get("latency_threads")
    runtime = "ONNX Runtime" if run.config.get("runtime") == "onnx" else "PyTorch"
    return f"{runtime} on {counted(threads, 'thread')}" if threads else runtime


def _next_work(folder: RunFolder, stage: int) -> str:
    if not stage:
        return "stage 0 training"
    if folder.manifest(stage - 1).is_last:
        return "the report"
    scored, selected = (folder.has(stage, name) for name in ("scores.npy", "policy.npy"))
    if not scored and not selected and folder.run().config.get("quantize", "none") != "none":
        return f"stage {stage}"  # It may only quantise.
    return f"stage {stage} {'retraining' if selected else 'selection' if scored else 'scoring'}"


def _change(folder: RunFolder, start: Result, end: Result) -> Change:
    gained = _right(folder, end.stage) - _right(folder, start.stage)
    return Change(
        split="validation" if start.test_top1 is None else "test",
        images=len(gained),
        top1=100 * float(gained.mean()),
        standard_error=100 * float(gained.std()) / math.sqrt(max(1, len(gained) - 1)),
        speedup=end.speedup,
        macs_cut=1 - end.macs / max(1, start.macs),
        params_cut=1 - end.params / start.params,
    )


def _right(folder: RunFolder, stage: int) -> np.ndarray:
    """How far each sample counts as right."""
    if folder.has(stage, "agreement.npy"):
        return folder.array(stage, "agreement.npy")
    return np.equal(*folder.array(stage, "predictions.npy").T).astype(float)


def _collapse(run: Run, start: Result, end: Result) -> str | None:
    lost = start.val_top1 - end.val_top1
    most = (
        _COLLAPSED_SHARE * (start.val_top1 - 100 / len(run.classes)) if run.classes else _MOST_NEIGHBOURS_LOST
    )
    if lost <= max(5, most):
        return None
    if not end.epochs:
        cause = "A refit alone cannot repair this cut: raise --epochs, or cut less"
    elif run.config["lr"]:
        cause = f"The likely cause is --lr {run.config['lr']:g}: leave it out"
    else:
        cause = (
            "The cut is probably too deep for this much retraining: raise --epochs, cut less, or lower --lr"
        )
    return (
        f"{'Agreement' if run.matches else 'Accuracy'} collapsed from {start.val_top1:.1f}% to "
        f"{end.val_top1:.1f}% on validation, so do not ship stage {end.stage}. {cause}. --max-drop keeps the "
        "last stage that holds."
    )


def describe(view: Overview) -> str:
    lines = [table(view.stage_columns, view.stage_cells(), left=(8,)), ""] if view.stages else []
    if change := view.change:
        interval = last_held(view.stages).speedup_interval
        spread = f" ({interval[0]:.2f} to {interval[1]:.2f})" if interval else ""
        lines.append(
            f"{change.speedup:.2f}× as fast{spread} in {view.clock} at a batch of {view.latency_batch}, "
            f"with {change.macs_cut:.0%} fewer MACs. "
            f"{view.metric.capitalize()} on {change.images:,} {change.split} {view.noun} changed by "
            f"{change.top1:+.2f} ± {change.standard_error:.2f} points."
        )
    elif view.next is None:
        lines.append("No stage kept within --max-drop, so the result is the starting model.")
    lines += view.notes + ([view.collapse] if view.collapse else [])
    lines += (
        [f"The file to serve is {view.file}"] if view.file and not view.next and not view.collapse else []
    )
    folder = shlex.quote(view.folder)
    if view.next is None:
        lines.append(f"Status: finished. The report is {view.folder}/report.html")
    elif view.status == "running":
        lines.append(f"Status: running, at {view.next}.")
    else:
        lines.append(f"Status: {view.status}. {view.message or ''}".rstrip())
        lines.append(f"Next is {view.next}. Continue with: infoprune resume {folder}")
    return "\n".join(lines)
