"""A run's status and stages, for `inspect`, the report and the closing table."""

import shlex
from dataclasses import dataclass, field, replace

from infoprune.errors import counted
from infoprune.moves.attribution import plan_in_words
from infoprune.runs.records import Result, Status, Summary, Timings, Verdict

from ..console import count, table
from ..judge.change import Change, change_of
from ..judge.choice import Choice, choice_of
from ..judge.collapse import collapse_of
from ..judge.scale import Scale
from ..judge.summary import as_judged
from ..judge.verdict import verdict_of
from ..store.folder import RunFolder


@dataclass(frozen=True)
class Overview:
    """Where this machine has timed the run, the speeds and the result are its own."""

    folder: str
    status: Status
    message: str | None
    next: str | None  # The work that comes next, unless the run has finished.
    latency_batch: int
    clock: str  # Where latency was timed, in words.
    unit_count: int
    metric: str
    noun: str
    result_stage: int | None = None
    stages: list[Result] = field(default_factory=list)
    teacher: Result | None = None  # If there is one, speed and quality count against it.
    outcomes: list[str] = field(default_factory=list)  # For each stage: "result", or why it is not.
    scale: Scale | None = None
    change: Change | None = None
    collapse: str | None = None  # A warning, if the result has lost much of what the model knew.
    notes: list[str] = field(default_factory=list)  # On the result: its moves and its quantisation.
    file: str | None = None  # The result as it is to be served, if the run made such a file.
    verdict: Verdict | None = None  # Once there is a stage to judge, or the run has finished.
    timings: list[Timings] = field(default_factory=list)  # By `infoprune time`, on each machine.

    @property
    def stage_columns(self) -> tuple[str, ...]:
        measured = (f"{split} {self.metric}" for split in ("val", "test"))
        return "stage", "units", "MACs", "params", *measured, "latency ms", "speed-up"

    def stage_cells(self) -> list[tuple[object, ...]]:
        return [self._cells(stage) for stage in self.stages]

    def teacher_cells(self) -> list[tuple[object, ...]]:
        return [("teacher", None, *self._cells(self.teacher)[2:])] if self.teacher else []

    def _cells(self, stage: Result) -> tuple[object, ...]:
        assert self.scale
        # A pruned model is timed in turns with the original, whose time then stands beside it.
        beside = f" of {stage.latency_ms * stage.speedup:.2f}" if stage.speedup != 1 or stage.stage else ""
        return (
            stage.stage,
            self.unit_count - len(stage.removed),
            count(stage.macs),
            count(stage.params),
            self.scale.value(stage.val),
            None if stage.test is None else self.scale.value(stage.test),
            f"{stage.latency_ms:.2f}{beside}",
            f"{stage.speedup:.2f}×",
        )


def overview(folder: RunFolder, status: Status | None = None) -> Overview:
    run, results = folder.run(), folder.all_results()
    summary = Summary(status) if status else folder.summary()
    if summary.status == "running" and not folder.is_being_written():
        summary = Summary("interrupted")
    view = Overview(
        folder=str(folder.path),
        status=summary.status,
        message=summary.message,
        next=None if summary.status == "finished" else _next_work(folder, len(results)),
        latency_batch=run.config["latency_batch"],
        clock=run.clock,
        unit_count=len(run.units),
        metric=run.metric,
        noun=run.noun,
    )
    if not results:
        return view
    choice = choice_of(folder, folder.timings_here())
    chosen, end = choice.stage, choice.end
    collapse = collapse_of(folder, choice.reference, end, choice.limit)
    mark = "result" + " so far" * bool(view.next) + ", collapsed" * bool(collapse)
    return replace(
        view,
        latency_batch=choice.latency_batch,
        clock=choice.clock,
        result_stage=chosen,
        stages=as_judged(choice),
        teacher=choice.curve.teacher,
        outcomes=[mark if each.stage == chosen else choice.why_not(each) for each in choice.curve.stages],
        scale=choice.scale,
        change=change_of(folder, choice.curve.stages, chosen) if choice.is_changed else None,
        collapse=collapse,
        notes=_notes(choice, results[chosen]) if chosen else [],
        file=str(folder.stage_path(chosen) / end.file) if end.file else None,
        verdict=verdict_of(choice) if choice.curve.candidates or not view.next else None,
        timings=folder.timings(),
    )


def _notes(choice: Choice, result: Result) -> list[str]:
    """`result` is as the run timed it."""
    run, plan = choice.run, choice.folder.plan(result.stage)
    cause = "smaller model" if choice.curve.teacher else "cut" if plan else None
    notes = [_quantisation_in_words(result, choice.reference, choice.scale, cause, run.quantisation)]
    if any(cut.move != "depth" for cut in plan):
        notes.insert(0, f"The moves: {plan_in_words(plan, len(run.units))}.")
    if run.config.get("quantize") == "int8" and not result.int8:
        notes.append("int8 was no faster for this model where the run timed it, so the file is float32.")
    return [note for note in notes if note]


def _quantisation_in_words(
    result: Result, start: Result, scale: Scale, cause: str | None, kind: str
) -> str | None:
    if shift := result.shift:
        return (
            f"Weights are zero or powers of two in {counted(len(shift.layers), 'layer')}: {shift.bits} bits "
            f"each, and {shift.mean_bits:.1f} over all parameters. That brings no speed on an ordinary CPU."
        )
    if not (int8 := result.int8):
        return None
    first, cut, final = start.val, int8.float_val, result.val
    if int8.float_test is not None:
        first, cut, final = start.reported, int8.float_test, result.reported
    by_cut, by_int8 = scale.between(first, cut), scale.between(cut, final)
    where = "On validation, the" if int8.float_test is None else "The"
    own = f"{result.speedup / int8.float_speedup:.2f}× and {by_int8}, in {counted(int8.layers, 'layer')}"
    left = f" Left in float: {', '.join(int8.in_float)}." if int8.in_float else ""
    if not cause:
        return f"{kind} gives {own}.{left}"
    return f"{where} {cause} gives {int8.float_speedup:.2f}× and {by_cut}; {kind} a further {own}.{left}"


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
    """The verdict comes last, and its last line names the file to ship."""
    rows = [(*cells, outcome) for cells, outcome in zip(view.stage_cells(), view.outcomes, strict=True)]
    rows[:0] = [(*cells, "") for cells in view.teacher_cells()]
    lines = [table((*view.stage_columns, ""), rows, left=(8,)), ""] if rows else []
    lines += view.notes + [timings_in_words(each) for each in view.timings]
    if not view.next:
        lines.append(f"Status: finished. The report is {view.folder}/report.html")
    elif view.status == "running":
        lines.append(f"Status: running, at {view.next}.")
    else:
        lines.append(f"Status: {view.status}. {view.message or ''}".rstrip())
        lines.append(f"Next is {view.next}. Continue with: infoprune resume {shlex.quote(view.folder)}")
    return "\n".join([*lines, "", *view.verdict.lines] if view.verdict else lines)


def timings_in_words(timings: Timings) -> str:
    picked = timings.stages[timings.result_stage]
    return (
        f"On {timings.machine}, in {timings.clock} at a batch of {timings.latency_batch}, the pick is stage "
        f"{timings.result_stage}: {picked.latency_ms:.2f} ms, {picked.speedup:.2f}× as fast."
    )
