"""`infoprune time`."""

import json
import os
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import replace

import torch
from pydantic_core import to_jsonable_python
from torch import nn

from infoprune.backends import BACKENDS
from infoprune.backends.clock import Served
from infoprune.errors import InputError, counted
from infoprune.forward.inputs import example_of
from infoprune.moves.attribution import last_size
from infoprune.runs.loading import load_unwrapped
from infoprune.runs.machine import this_machine
from infoprune.runs.records import Result, StageTiming, Timings

from ..config.parsing import make_config
from ..config.settings import Config
from ..console import progress
from ..judge.choice import choice_of
from ..model.starting import own_architecture
from ..report.overview import describe, overview
from ..report.page import write_report
from ..setup.reach import check_serving, clock_for
from ..setup.teacher import teacher_model
from ..store.folder import RunFolder
from ..workers.group import joined
from .choosing import asked_for, finished_stages

_SECONDS = 2  # For each stage.


@torch.no_grad()
def main(arguments: Namespace) -> None:
    folder, asked = RunFolder(arguments.folder), asked_for(arguments)
    stored = {name: folder.run().config.get(name) for name in ("runtime", "latency_batch", "latency_threads")}
    config = make_config(stored | arguments.settings)
    if folder.is_being_written():
        raise InputError(f"The run in {folder.path} is at work, and would disturb the timing. Wait for it.")
    if not os.access(folder.path, os.W_OK):
        raise InputError(f"{folder.path} is read-only, and the timings are kept in it. Time a copy.")
    # The user's model may print.
    with redirect_stdout(sys.stderr), joined(config.workers.device, config.workers.timeout) as workers:
        clock, stages = _timed(folder, config, workers.device)
    timings = Timings(this_machine(), clock, config.serving.latency_batch, stages, *asked, 0, folder.state())
    timings = replace(timings, result_stage=choice_of(folder, timings).again().stage)
    folder.write_sealed(folder.timings_path(timings.machine), timings)
    write_report(folder)
    view = overview(folder)
    shown = to_jsonable_python(timings) | {"verdict": to_jsonable_python(view.verdict)}
    print(json.dumps(shown) if arguments.json else describe(view))


def _timed(folder: RunFolder, config: Config, device: torch.device) -> tuple[str, list[StageTiming]]:
    """The clock in words, and each stage timed in turns with stage 0 or the teacher."""
    run, results, serving = folder.run(), finished_stages(folder), config.serving
    backend, source = BACKENDS[serving.runtime](), config.source.architecture
    check_serving(serving, bool(run.generation))
    backend.check()
    if any(each.int8 and each.file != f"model.{backend.suffix}" for each in results):
        raise InputError(
            f"This run's stages are {run.quantisation} files, which --runtime {serving.runtime} cannot open."
        )
    architecture, is_on_gpu = (
        own_architecture(source, run.architecture) if source else None,
        backend.is_on_gpu(device),
    )
    place = device if is_on_gpu and not backend.suffix else torch.device("cpu")
    example = example_of(run.preprocessing, place)
    clock = clock_for(serving, nn.Identity(), example, run.preprocessing)

    def served(result: Result) -> Served:
        if result.file != f"model.{backend.suffix}":
            return clock.serve(load_unwrapped(folder, result, architecture).to(place))
        plan = [*run.architecture.cuts_before, *folder.plan(result.stage)]
        return clock.serve_file(folder.served(result), last_size(plan))

    if teacher := folder.teacher():
        theirs = teacher_model(teacher).to(place), example_of(teacher.run().preprocessing, place)
        start, stages = clock.with_teacher(*theirs).reference, []
    else:
        start = served(results[0])
        stages = [StageTiming(clock.time_served([start], _SECONDS / 2).ms[0], 1, None, False)]
    with progress("Timing the stages", len(results) - len(stages), "stage") as bar:
        for result in results[len(stages) :]:
            timing = clock.time_served([start, served(result)], _SECONDS)
            stages.append(
                StageTiming(timing.ms[-1], timing.speedup, timing.interval, timing.is_noisy, timing.phases)
            )
            bar.update()
    threads = counted(serving.latency_threads, "thread") if serving.latency_threads else "its default threads"
    return f"{backend.title} on {'a GPU' if is_on_gpu else threads}", stages
