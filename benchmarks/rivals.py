"""infoprune against what a careful engineer would do instead, from a start that is trained to the end.

The steps `ours` and `peers` leave their files in `--out`. `table` then times them all, with our runs of any
`--minutes`, and needs an idle machine. With no step named, all three run.
"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import fine_tuned, finish, flags_of, grocery_splits
from plain import first_layers, plain_int8
from results import record
from workbench import Workbench

from infoprune.backends import BACKENDS
from infoprune.backends.clock import Served
from infoprune.backends.timing import in_turns
from infoprune.forward.inputs import example_of
from infoprune.forward.resizing import as_taken
from infoprune.runs.loading import load_unwrapped
from infoprune.runs.reader import RunFiles
from infoprune.stages.training.deadline import Deadline

SOURCES = {
    "ResNet-18": "timm:resnet18.a1_in1k",
    "ResNet-50": "timm:resnet50.a1_in1k",
    "MobileNetV3": "timm:mobilenetv3_large_100.ra_in1k",
    "BERT": "hf:google-bert/bert-base-uncased",
    "MiniLM": "hf:sentence-transformers/all-MiniLM-L6-v2",
}
SIDE = 160
TIMINGS, TIMING_SECONDS = 5, 8


@dataclass(frozen=True)
class Case:
    data: str
    model: str
    speedup: float
    student: str | None = None
    layers: int | None = None  # The first ones, which are about as fast in int8.
    aim: str = ""  # Tells apart the cases of one model.

    @property
    def title(self) -> str:
        return f"{self.model}{' as teacher' * bool(self.student)}{self.aim}, {self.data}"


CASES = {
    "resnet18": Case("Grocery", "ResNet-18", 6.6),
    "resnet18-deep": Case("Grocery", "ResNet-18", 7.2, aim=" cut deep"),
    "resnet50-teacher": Case("Grocery", "ResNet-50", 20, student="MobileNetV3"),
    "bert": Case("Banking77", "BERT", 12, layers=3),
    "bert-deep": Case("Banking77", "BERT", 35, layers=1, aim=" cut deep"),
    "bert-teacher": Case("Banking77", "BERT", 46, student="MiniLM"),
}


@dataclass(frozen=True)
class Entry:
    method: str
    served: Served
    val: float
    test: float
    cut: str | None = None
    minutes: float | None = None


class Contest:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.case, self.out = options, CASES[options.case], options.out
        self.run_name = f"ours-{options.minutes:g}"
        self.data: dict[str, Any] = {"data": options.data}
        if self.case.data == "Grocery":
            self.data = grocery_splits(options.data) | {"image_size": SIDE}
        self.data |= {"device": "cpu", "runtime": "onnx", "latency_threads": 1}

    def ours(self) -> None:
        case, flags = self.case, {"preset": "deploy", "speedup": self.case.speedup}
        flags["minutes"] = self.options.minutes
        if case.student:
            settings = self.data | {"model": SOURCES[case.student], "teacher": self._start(case.model).path}
        else:
            settings = self._fine_tuned(case.model)
        done = finish(self.out / f"{self.options.case}-{self.run_name}", **settings | flags)
        files, result = done.files, done.result
        inputs = as_taken(load_unwrapped(files, result, None), example_of(files.run().preprocessing))
        served = Served(files.served(result), inputs)
        method = flags_of(flags) + (f" on {case.student}, with `--teacher`" if case.student else "")
        self._save(self.run_name, [Entry(method, served, result.val, result.test, done.cut, done.minutes)])

    def peers(self) -> None:
        self._save("peers", list(self._peers()))

    def table(self) -> None:
        own = self._path(self.run_name)  # Last, where the README's table looks for it.
        others = sorted(set(self.out.glob(self._path("ours-*").name)) - {own})
        paths = [self._path("peers"), *others, own]
        entries = [each for path in paths for each in torch.load(path, weights_only=False)]
        runtime = BACKENDS["onnx"]()
        tasks = [partial(runtime.open(each.served.content, 1), each.served.inputs) for each in entries]
        times = np.array([in_turns(tasks, TIMING_SECONDS).ms for _ in range(TIMINGS)]).T
        for entry, ms in zip(entries, times, strict=True):
            speedups = times[0] / ms
            row = {"Model, data": self.case.title, "Method": entry.method, "Cut": entry.cut}
            row |= {
                "Minutes": entry.minutes,
                "ms": np.median(ms).item(),
                "Speed-up": np.median(speedups).item(),
            }
            row["Range"] = f"{speedups.min():.2f} to {speedups.max():.2f}" if np.ptp(speedups) else None
            record("rivals", row | {"Validation top-1": entry.val, "Test top-1": entry.test}, keys=2)

    def _peers(self) -> Iterator[Entry]:
        case = self.case
        bench, start = Workbench(self._fine_tuned(case.model)), self._start(case.model).results()[0]
        yield Entry("The starting model", bench.clock.start, start.val, start.test)
        if case.student:
            bench, method = Workbench(self._fine_tuned(case.student)), f"{case.student}, fine-tuned"
            start = self._start(case.student).results()[0]
            yield Entry(method, bench.clock.start, start.val, start.test)
            yield self._in_int8(bench, f"{method}, in plain int8", bench.clock.start)
        else:
            yield self._in_int8(bench, "Plain int8", bench.clock.start)
        if case.layers:
            began, model = time.monotonic(), first_layers(bench.original, case.layers)
            deadline = Deadline(bench.stage.overall.elapsed + 60 * self.options.minutes)
            bench.method.recover.retrain(bench.stage, model, 10, deadline=deadline)
            served = bench.clock.serve(model)
            method = "The first layer" if case.layers == 1 else f"The first {case.layers} layers"
            yield self._judged(bench, method, served, minutes=(time.monotonic() - began) / 60)
            yield self._in_int8(bench, f"{method}, in plain int8", served)

    def _fine_tuned(self, model: str) -> dict[str, Any]:
        """Once for all cases."""
        return fine_tuned(self.out / f"{model.lower()}-start", self.data | {"model": SOURCES[model]})

    def _start(self, model: str) -> RunFiles:
        return RunFiles(self._fine_tuned(model)["weights"].parents[1])

    def _judged(self, bench: Workbench, method: str, served: Served, **work: Any) -> Entry:
        val, test = (bench.metric(served.content, split) for split in ("val", "test"))
        return Entry(method, served, val, test, **work)

    def _in_int8(self, bench: Workbench, method: str, served: Served) -> Entry:
        return self._judged(bench, method, served._replace(content=plain_int8(bench, served.content)))

    def _path(self, step: str) -> Path:
        return self.out / f"{self.options.case}-{step}.pt"

    def _save(self, step: str, entries: list[Entry]) -> None:
        torch.save(entries, self._path(step), pickle_protocol=4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--steps", nargs="+", choices=["ours", "peers", "table"])
    parser.add_argument("--data", type=Path, required=True, help="the folder of Grocery or Banking77")
    parser.add_argument("--minutes", type=float, required=True, help="for us, and for a peer that retrains")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    contest = Contest(options)
    for step in options.steps or ["ours", "peers", "table"]:
        getattr(contest, step)()
