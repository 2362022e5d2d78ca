"""Measuring an outside teacher, which is kept in the run folder as a run of one stage."""

from dataclasses import replace
from functools import partial
from typing import Any

from infoprune.runs.records import TEACHER, Result
from infoprune.runs.tokenizers import tokenizer_files
from infoprune.runs.weights_file import write_weights
from infoprune.structure.graph import record_graph

from ..console import count, say
from ..store.folder import RunFolder
from ..store.stage import Stage
from ..training.outside import OutsideTeacher
from .measure import Measurement, by_key
from .speed import TIMING_SECONDS


def measure_teacher(first: Stage, teacher: OutsideTeacher, measure: Measurement) -> None:
    """On this run's held-out samples, and with its classes in this run's order."""
    folder, clock = RunFolder(first.folder.path / TEACHER), measure.speed.clock
    stage, on_first = replace(first, folder=folder), first.workers.on_first
    if stage.manifest().result:
        return
    feeds = {name: teacher.feed_for(feed) for name, feed in measure.feeds.items()}
    measured, graph = (
        measure.evaluated(stage, teacher.forward, feeds),
        record_graph(teacher.model, teacher.example),
    )
    measure.baseline.evaluation = measured["val"]
    result = Result(
        stage=0,
        removed=[],
        macs=graph.macs,
        params=graph.params,
        latency_ms=on_first(lambda: clock.time_served([clock.reference], TIMING_SECONDS).ms[0]),
        speedup=1,
        epochs=0,
        held=True,
        **by_key(measured),
    )
    files: dict[str, Any] = {"model.safetensors": partial(write_weights, teacher.model)}
    files |= tokenizer_files(teacher.tokenizer) if teacher.tokenizer else {}
    on_first(lambda: folder.write_run(teacher.run))
    stage.add(files | measure.answer_files(measured, feeds), result=result)
    say(f"The teacher: validation {measure.task.metric} {result.val:.2f}, {count(graph.macs)} MACs")
