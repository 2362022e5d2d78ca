"""A run from start to end: joining the workers, holding the folder, and recording how it ended."""

import ctypes
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from infoprune.errors import InputError, RunError, first_line

from .chance import globals_restored
from .choosing import time_cut
from .config import Config
from .console import counted, say
from .continuity import warn_if_inexact, work_begun
from .job import Job
from .loop import run_stages
from .preparation import check_folder, prepare
from .report import write_report
from .settings import IN_MEMORY
from .signals import Interrupted, deferring_signals
from .targets import deepest_cut
from .workers import joined


def execute(config: Config, objects: dict[str, Any]) -> Path:
    keep_freed_memory()
    with joined(config.device, config.timeout) as workers, globals_restored(), _repeatable(workers.device):
        job = prepare(config, objects, workers)
        folder = job.folder
        if workers.on_first(lambda: folder.exists() and folder.is_complete()):
            say(f"{folder.path} is already finished.")
            return folder.path
        workers.on_first(lambda: _check_speedup(job))
        with ExitStack() as stack, deferring_signals(workers.stop):
            workers.on_first(lambda: _take_folder(job, stack))
            try:
                status = run_stages(job)
            except Interrupted as stop:
                if IN_MEMORY not in vars(config).values():
                    stop.command = f"infoprune resume {shlex.quote(str(folder.path))}"
                _note(job, "interrupted", None)
                workers.agree()  # torchrun ends all workers as soon as one exits.
                raise
            except Exception as error:
                cause = workers.root_cause(error)
                _note(
                    job,
                    "failed",
                    str(cause) if isinstance(cause, (InputError, RunError)) else first_line(cause),
                )
                raise
            workers.on_first(lambda: _conclude(job, status))
        return folder.path


def _check_speedup(job: Job) -> None:
    begun = job.folder.exists() and "selection" in work_begun(job.folder)
    if (
        job.config.speedup
        and not begun
        and (most := time_cut(job, job.target.candidates)) < job.config.speedup
    ):
        raise InputError(
            f"The target is out of reach: the deepest cut is {most:.2f}× as fast at a batch of "
            f"{job.config.latency_batch}. {deepest_cut(job.structure, job.target.candidates)}"
        )


def _take_folder(job: Job, stack: ExitStack) -> None:
    folder, record = job.folder, job.record
    stack.enter_context(folder.locked())
    check_folder(folder, job.config, record)  # Another run may have come and gone since the first check.
    if folder.exists():
        warn_if_inexact(folder.run(), record)
    say(f"{'Continuing' if folder.exists() else 'Starting'} the run in {folder.path}")
    sizes = ", ".join(f"{count:,} {name}" for name, count in record["images"].items())
    shape = "×".join(map(str, job.example.shape[1:]))
    say(f"{counted(len(job.units), 'unit')}; {len(job.data.classes)} classes; images of {shape}: {sizes}")
    folder.write_run(record)
    for result in folder.results():
        folder.drop_progress(result["stage"])
    folder.write_summary("running")


def _note(job: Job, status: str, message: str | None) -> None:
    if job.workers.is_first:
        with suppress(RunError, InputError):  # The disk may be full; the first error is the one to show.
            job.folder.write_summary(status, message)


def _conclude(job: Job, status: str) -> None:
    write_report(job.folder, status)
    job.folder.write_summary(status)


@contextmanager
def _repeatable(device: torch.device) -> Iterator[None]:
    """Exact resume on a GPU needs its deterministic kernels. Gradients are on, whatever the caller set."""
    before = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    with ExitStack() as stack, torch.inference_mode(False), torch.enable_grad():
        if device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            stack.callback(torch.use_deterministic_algorithms, before[0], warn_only=before[1])
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.use_deterministic_algorithms(True, warn_only=True)
            torch.backends.cudnn.benchmark = False
        yield


def keep_freed_memory() -> None:
    """Stop glibc from handing activations back to the kernel, only to fault them in again each step."""
    trim_threshold, mmap_threshold = -1, -3
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(mmap_threshold, 32 * 2**20)
        mallopt(trim_threshold, 2**30)
