"""A run from start to end: joining the workers, holding the folder, and recording how it ended."""

import shlex
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from infoprune.errors import InputError, RunError, explaining_memory, first_line
from infoprune.runs.records import EXPORTS, Run, Status

from .config.fields import IN_MEMORY
from .config.settings import Config
from .console import say, warn
from .method import Method
from .pacing.forecast import EXPORT_SECONDS, HEAD_START, RATES, Forecast, measured_rates
from .pacing.outlook import Outlook, outlook
from .pacing.progress import Overall
from .report.overview import overview
from .setup.assembly import assemble
from .setup.briefing import describe_input, warn_if_seen
from .setup.reach import can_export, check_reach
from .store.continuity import budget_from, check_contents, goes_further, warn_if_inexact, work_begun
from .store.folder import RunFolder
from .store.stage import ENDED_AT, Stage
from .tasks.evaluation import evaluate
from .workers.group import Workers, joined
from .workers.process import repeatable
from .workers.seeds import globals_restored
from .workers.signals import Interrupted, deferring_signals


@explaining_memory()
def execute(config: Config, objects: dict[str, Any], anew: bool = False) -> Path:
    """With `anew`, a finished run gets its budget again though no setting has changed."""
    overall = Overall()
    with _joined(config) as workers:
        config, folder, run, method = assemble(config, objects, workers)
        is_finished = workers.on_first(folder.is_finished)
        further = workers.on_first(lambda: goes_further(folder, config)) or (anew and is_finished)
        if is_finished and not further:
            workers.on_first(lambda: _mend(folder))
            return folder.path
        run = replace(run, budget_from=workers.on_first(lambda: budget_from(folder, run, further)))
        first = Stage(0, folder, workers, overall)
        timings = _first_timings(method, run, first, with_rates=bool(config.run.minutes))
        begun = workers.on_first(lambda: work_begun(folder))
        if further or "selection" not in begun:
            workers.on_first(lambda: check_reach(method.climb.target, config, method.clock))
        if minutes := config.run.minutes:
            forecast = Forecast.of(method, timings, workers.count)
            if further or not begun & {"stage 0 training", "scoring"}:
                workers.on_first(lambda: forecast.check(minutes, overall.elapsed, further))
            method = forecast.within(minutes)
        with _holding(first, config, run, timings, "Extending" if further else None):
            with closing(overall):
                status = _work(method, run, config, first)
            workers.on_first(lambda: _conclude(folder, status))
        return folder.path


@explaining_memory()
def look_ahead(config: Config) -> Outlook:
    """Opens the run's folder and leaves its timings there, but begins none of its work."""
    overall = Overall()
    with _joined(config) as workers:
        config, folder, run, method = assemble(config, {}, workers)
        if "scoring" in workers.on_first(lambda: work_begun(folder)):
            raise InputError(
                f"The run in {folder.path} has begun. See it with inspect, or choose another --out."
            )
        spent, first = overall.elapsed, Stage(0, folder, workers)
        timings = _first_timings(method, run, first, with_rates=True)
        forecast, minutes = Forecast.of(method, timings, workers.count), config.run.minutes
        if minutes:
            workers.on_first(lambda: forecast.check(minutes, overall.elapsed, False))
        with _holding(first, config, run, timings, "Planning"):
            describe_input(run, config.source, method.measure.task)
            found = outlook(forecast, first, config.target.speedup, minutes, spent)
            workers.on_first(lambda: folder.write_summary("paused"))
        return found


def _first_timings(method: Method, run: Run, first: Stage, with_rates: bool) -> dict[str, float]:
    """Stage 0's timings, with what is found out before any work. Nothing is written yet."""
    timings, on_first = dict(first.manifest().timings), first.workers.on_first
    if EXPORTS not in timings:
        began = first.overall.elapsed
        timings[EXPORTS] = float(on_first(lambda: can_export(method.clock, run)))
        timings[EXPORT_SECONDS] = on_first(lambda: first.overall.elapsed - began)
    if with_rates and not timings.keys() >= set(RATES):
        timings |= zip(RATES, on_first(lambda: measured_rates(method, first)), strict=True)
    if with_rates and (clock := method.clock).teacher and HEAD_START not in timings:
        timings[HEAD_START] = on_first(lambda: clock.against_reference(clock.serve(clock.original)).speedup)
    return timings


@contextmanager
def _joined(config: Config) -> Iterator[Workers]:
    with (
        joined(config.workers.device, config.workers.timeout) as workers,
        globals_restored(),
        repeatable(workers.device.type == "cuda"),
    ):
        yield workers


@contextmanager
def _holding(
    first: Stage, config: Config, run: Run, timings: dict[str, float], doing: str | None = None
) -> Iterator[None]:
    """The folder is locked, has stage 0's `timings`, and is told how the work ends."""
    folder, workers = first.folder, first.workers
    with ExitStack() as stack, deferring_signals(workers.stop):
        workers.on_first(lambda: _take(folder, config, run, stack, doing))
        with _noting_failure(folder, workers, IN_MEMORY not in config.flat().values()):
            if timings != (stored := first.manifest().timings):
                first.add({}, timings=timings | stored)
            yield


def _take(folder: RunFolder, config: Config, run: Run, stack: ExitStack, doing: str | None) -> None:
    stack.enter_context(folder.locked())
    check_contents(folder, config, run)  # Another run may have come and gone since the first check.
    if folder.exists():
        warn_if_inexact(folder.run(), run)
    say(f"{doing or ('Continuing' if folder.exists() else 'Starting')} the run in {folder.path}")
    folder.write_run(run)
    for result in folder.results():
        folder.drop_progress(result.stage)
    folder.store_pick()
    folder.write_summary("running")


def _work(method: Method, run: Run, config: Config, first: Stage) -> Status:
    task, trainer = method.measure.task, method.train.trainer
    describe_input(run, config.source, task)
    results = first.workers.on_first(first.folder.results)
    last, overall = first.numbered(max(0, len(results) - 1)), first.overall
    if len(results) > run.budget_from:
        overall.set_elapsed(last.manifest().timings.get(ENDED_AT, overall.elapsed))
    overall.seconds = 60 * (config.run.minutes or 0)
    overall.epochs = method.recover.epochs + method.train.expected_epochs * (not run.budget_from)
    overall.epochs_done = sum(each.epochs for each in results[run.budget_from :])
    if not results and run.origin == "trained" and method.train.epochs:
        # Fine-tuning would hide a mistake in the input.
        metric = evaluate(method.original, task, trainer.val, first.workers, "Starting accuracy").metric
        say(f"Before fine-tuning: validation {task.metric} {metric:.2f}")
        task.warn_of_start(metric)
    start = method.start(first)
    task.warn_of_start(start.val)
    warn_if_seen(start, run)
    return method.prune(last, config.run.stop_after)


@contextmanager
def _noting_failure(folder: RunFolder, workers: Workers, resumable: bool) -> Iterator[None]:
    def note(status: Status, message: str | None) -> None:
        with suppress(RunError, InputError):  # The disk may be full; the first error is the one to show.
            if workers.is_first:
                folder.write_summary(status, message)

    try:
        with explaining_memory():
            yield
    except Interrupted as stop:
        stop.command = f"infoprune resume {shlex.quote(str(folder.path))}" if resumable else None
        note("interrupted", None)
        workers.agree()  # torchrun ends all workers as soon as one exits.
        raise
    except Exception as error:
        cause = workers.root_cause(error)
        note("failed", str(cause) if isinstance(cause, (InputError, RunError)) else first_line(cause))
        raise


def _mend(folder: RunFolder) -> None:
    """A finished run is left as it is, but for derived files that are damaged or missing."""
    say(f"{folder.path} is already finished.")
    folder.write_units()
    if not folder.has_report():
        _write_report(folder, "finished")


def _write_report(folder: RunFolder, status: Status) -> None:
    from .report.page import write_report  # matplotlib is slow to import, and only the first worker needs it.

    write_report(folder, status)


def _conclude(folder: RunFolder, status: Status) -> None:
    _write_report(folder, status)
    folder.write_summary(status)
    if collapse := overview(folder, status).collapse:
        warn(collapse)
