"""Arguments, runs and timing that the benchmarks share."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infoprune.moves.attribution import plan_in_words
from infoprune.runs.reader import RunFiles
from infoprune.runs.records import Result
from infoprune.stages import run
from infoprune.stages.store.stage import STEP_SECONDS
from infoprune.stages.workers.process import keep_freed_memory

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
keep_freed_memory()  # As the command line does. Baselines get it too.

_SCRATCH = tempfile.TemporaryDirectory()  # Removed at exit.


def scratch() -> Path:
    return Path(tempfile.mkdtemp(dir=_SCRATCH.name))


def cifar_parser(description: str | None, rows: Collection[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("rows", nargs="+", choices=rows)
    parser.add_argument("--data", type=Path, required=True, help="CIFAR-10, as train/ and test/ folders")
    parser.add_argument("--checkpoints", type=Path, required=True, help="holds resnet56-*.th, resnet20-*.th")
    return parser


def cifar_settings(options: argparse.Namespace, model: str = "resnet56") -> dict[str, Any]:
    weights = next(options.checkpoints.glob(f"{model}-*.th"))
    return {"model": model, "weights": weights, "data": options.data, "device": "cpu"}


def grocery_splits(folder: Path) -> dict[str, Any]:
    splits = {"data": "train.txt", "val": "val.txt", "test": "test.txt"}
    return {flag: folder / name for flag, name in splits.items()} | {"label_column": 2}


def flags_of(settings: dict[str, Any]) -> str:
    """Spell settings as flags, to name a table's row."""
    words = []
    for name, value in settings.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        words += [
            f"--{name.replace('_', '-')}",
            *(f"{each:g}" if isinstance(each, float) else str(each) for each in values),
        ]
    return f"`{' '.join(words)}`"


@dataclass(frozen=True)
class Finished:
    files: RunFiles
    start: Result
    result: Result
    minutes: float | None  # None if the run was interrupted and resumed.

    @property
    def epochs(self) -> float:
        """Of retraining, in the stages that led to the result."""
        return sum(each.epochs for each in self.files.results()[1:] if each.held)

    @property
    def training_minutes(self) -> float:
        """Of its steps alone, in all its stages."""
        stages = (self.files.manifest(each.stage) for each in self.files.results())
        return sum(each.timings.get(STEP_SECONDS, 0) for each in stages) / 60

    @property
    def cut(self) -> str:
        return plan_in_words(self.files.plan(self.result.stage), len(self.files.run().units))


def finish(out: Path, **settings: Any) -> Finished:
    """Take a run to its end. One that has ended is not repeated, and keeps the minutes that it took."""
    began, is_new, timed = time.monotonic(), not out.exists(), out.with_name(f"{out.name}.minutes")
    if is_new:
        timed.unlink(missing_ok=True)
    files = RunFiles(run(out=out, **settings))
    if is_new:
        timed.write_text(str((time.monotonic() - began) / 60))
    results, minutes = files.results(), float(timed.read_text()) if timed.exists() else None
    return Finished(files, results[0], results[files.result_stage()], minutes)


def fine_tuned(out: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Train a start by the default rule, unless `out` has it, and add its weights to the settings."""
    if not (weights := out / "stage_00/model.safetensors").exists():
        run(out=out, stop_after="score", rounds=1, **settings)
    return settings | {"weights": weights}


def seconds(task: Callable[[], object]) -> float:
    start = time.perf_counter()
    task()
    return time.perf_counter() - start


def medians(tasks: dict[str, Callable[[], object]], turns: int) -> dict[str, float]:
    """Return each task's median seconds. The tasks take turns, so that a busy spell meets all alike."""
    times = [{name: seconds(task) for name, task in tasks.items()} for _ in range(turns)]
    return {name: statistics.median(turn[name] for turn in times) for name in tasks}
