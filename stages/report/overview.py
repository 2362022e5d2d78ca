"""A run's status and stages, for `inspect`, the report and the closing table."""

import shlex
from dataclasses import dataclass

from infoprune.errors import counted
from infoprune.moves.attribution import plan_in_words
from infoprune.runs.records import Result, Status, Summary, last_held

from ..console import count, figure, table
from ..judge.change import Change, change_of
from ..judge.verdict import Verdict, collapse_of, verdict_of
from ..store.folder import RunFolder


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
    notes: list[str]  # On the result: its moves and its quantisation.
    file: str | None  # The result as it is to be served, if the run made such a file.
    metric: str
    noun: str
    verdict: Verdict | None  # Once the run has finished.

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
            figure(stage.val, ".2f"),
            figure(stage.test, ".2f"),
            f"{stage.latency_ms:.2f}{beside}",
            f"{stage.speedup:.2f}×",
            f"{mark}, collapsed"
            if mark and self.collapse
            else mark
            if stage.held
            else "collapsed"
            if stage.failure
            else "past --max-drop",
        )


def overview(folder: RunFolder, status: Status | None = None) -> Overview:
    run, results, chosen = folder.run(), folder.all_results(), folder.result_stage()
    summary = Summary(status) if status else folder.summary()
    if summary.status == "running" and not folder.is_being_written():
        summary = Summary("interrupted")
    served = chosen and results[chosen].file
    change = change_of(folder, results[0], results[chosen]) if chosen else None
    return Overview(
        folder=str(folder.path),
        status=summary.status,
        message=summary.message,
        next=None if summary.status == "finished" else _next_work(folder, len(results)),
        result_stage=chosen,
        latency_batch=run.config["latency_batch"],
        clock=run.clock,
        unit_count=len(run.units),
        stages=results,
        change=change,
        collapse=collapse_of(folder, results[0], results[chosen]) if chosen else None,
        notes=_notes(folder, results) if chosen else [],
        file=str(folder.stage_path(chosen) / served) if chosen and served else None,
        metric=run.metric,
        noun=run.noun,
        verdict=verdict_of(folder, results, change) if summary.status == "finished" else None,
    )


def _notes(folder: RunFolder, results: list[Result]) -> list[str]:
    run, start, result = folder.run(), results[0], last_held(results)
    plan, config = folder.plan(result.stage), run.config
    notes = [_quantisation_in_words(result, start)]
    if any(cut.move != "depth" for cut in plan):
        notes.insert(0, f"The moves: {plan_in_words(plan, len(run.units))}.")
    if config.get("quantize") == "int8" and not result.int8:
        notes.append("int8 was no faster for this model on this machine, so the file is float32.")
    return [note for note in notes if note]


def _quantisation_in_words(result: Result, start: Result) -> str | None:
    if shift := result.shift:
        return (
            f"Weights are zero or powers of two in {counted(len(shift.layers), 'layer')}: {shift.bits} bits "
            f"each, and {shift.mean_bits:.1f} over all parameters. That brings no speed on an ordinary CPU."
        )
    if not (int8 := result.int8):
        return None
    first, cut, final = start.reported, int8.float_reported, result.reported
    left = f" Left in float: {', '.join(int8.in_float)}." if int8.in_float else ""
    gain = result.speedup / int8.float_speedup
    own = f"{gain:.2f}× and {final - cut:+.2f} points, in {counted(int8.layers, 'layer')}"
    if result.macs == start.macs:
        return f"int8 gives {own}.{left}"
    return (
        f"The cut gives {int8.float_speedup:.2f}× and {cut - first:+.2f} points; int8 a further {own}.{left}"
    )


def _next_work(folder: RunFolder, stage: int) -> str:
    if not stage:
        return "stage 0 training"
    if folder.is_last(stage - 1):
        return "the report"
    scored, selected = (folder.has(stage, name) for name in ("scores.npy", "policy.npy"))
    if not scored and not selected and folder.run().config.get("quantize", "none") != "none":
        return f"stage {stage}"  # It may only quantise.
    return f"stage {stage} {'retraining' if selected else 'selection' if scored else 'scoring'}"


def describe(view: Overview) -> str:
    lines = [table(view.stage_columns, view.stage_cells(), left=(8,)), ""] if view.stages else []
    lines += view.notes + ([view.collapse] if view.collapse and not view.verdict else [])
    lines += (
        [f"The file to serve is {view.file}"] if view.file and not view.next and not view.collapse else []
    )
    folder = shlex.quote(view.folder)
    if view.verdict:
        lines += [f"Status: finished. The report is {view.folder}/report.html", "", view.verdict.in_words()]
    elif view.status == "running":
        lines.append(f"Status: running, at {view.next}.")
    else:
        lines.append(f"Status: {view.status}. {view.message or ''}".rstrip())
        lines.append(f"Next is {view.next}. Continue with: infoprune resume {folder}")
    return "\n".join(lines)
