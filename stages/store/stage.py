"""One stage's files, as every worker sees them. Only the first worker touches the disk."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from infoprune.runs.records import Cut, LogRow, Manifest, Result
from infoprune.runs.weights_file import stream_weights, take_weights, write_weights

from ..pacing.progress import Overall
from ..workers.group import Workers
from .checkpoints import Checkpoints
from .encoding import encoded, log_bytes
from .folder import RunFolder

# Among a stage's timings. The run's clock leaves out the work that a kill has lost.
ENDED_AT, STEP_SECONDS, MEASURING_SECONDS = "ended at", "seconds of training", "seconds of measuring"


class History(NamedTuple):
    """The finished stages."""

    manifests: list[Manifest]
    first: int  # See `Run.budget_from`.

    @property
    def results(self) -> list[Result]:
        return [each.result for each in self.manifests if each.result]

    @property
    def own(self) -> list[Manifest]:
        """Those after stage 0 that the present budget has paid for."""
        return self.manifests[max(1, self.first) :]

    @property
    def cuts(self) -> list[Result]:
        return [each.result for each in self.own if each.result and each.chosen is not None]

    @property
    def trained(self) -> list[Result]:
        return [each.result for each in self.own if each.result and each.result.epochs]


@dataclass(frozen=True)
class Stage:
    number: int
    folder: RunFolder
    workers: Workers
    overall: Overall = field(default_factory=Overall)

    def next(self) -> "Stage":
        return self.numbered(self.number + 1)

    def numbered(self, number: int) -> "Stage":
        return replace(self, number=number)

    def is_at(self, step: str, epochs: float | None = None) -> None:
        """Tell any audit hook which step is at work, and move the bar by the epochs trained so far."""
        sys.audit("infoprune.step", self.number, step)
        self.overall.show(epochs)

    def history(self) -> History:
        """The stages before this one."""
        folder = self.folder
        return self.workers.on_first(
            lambda: History(list(map(folder.manifest, range(self.number))), folder.run().budget_from)
        )

    def manifest(self) -> Manifest:
        return self.workers.on_first(lambda: self.folder.manifest(self.number))

    def array(self, name: str) -> np.ndarray:
        return self.workers.on_first(lambda: self.folder.array(self.number, name))

    def plan(self) -> list[Cut]:
        return self.workers.on_first(lambda: self.folder.plan(self.number))

    def add(self, files: dict[str, Any], **entries: Any) -> None:
        self.workers.on_first(lambda: self.folder.add(self.number, encoded(files), **entries))

    def checkpoints(self, kind: str) -> Checkpoints:
        return Checkpoints(self.folder.progress_path(self.number), kind, self.workers)

    def timing(self, key: str, measure: Callable[[], float]) -> float:
        return self.timings([key], lambda: [measure()])[0]

    def timings(self, keys: list[str], measure: Callable[[], list[float]]) -> list[float]:
        """Measured once and stored, so that a resumed run decides as an unbroken one would."""
        self.workers.stop_if_asked()
        timings = self.manifest().timings
        if not timings.keys() >= set(keys):
            timings |= zip(keys, self.workers.on_first(measure), strict=True)
            self.add({}, timings=timings)
        return [timings[key] for key in keys]

    def mark(self, key: str) -> float:
        """The run's clock when it first came here. A resumed run sets its clock to that."""
        self.overall.set_elapsed(seconds := self.timing(key, lambda: self.overall.elapsed))
        return seconds

    def load_weights(self, model: nn.Module) -> None:
        path = self.workers.on_first(lambda: self.folder.checked(self.number, "model.safetensors"))
        tensors = stream_weights(path)
        take_weights(model, iter(lambda: self.workers.on_first(lambda: next(tensors, None)), None))

    def finish(
        self, model: nn.Module, log: list[LogRow], files: dict[str, Any], result: Result, measuring: float
    ) -> None:
        """`measuring` is the time that the result took."""

        def write() -> None:
            own = {
                "model.safetensors": partial(write_weights, model),
                "train_log.csv": log_bytes(log, result),
            }
            times = {ENDED_AT: self.overall.elapsed, MEASURING_SECONDS: measuring}
            timings = self.folder.manifest(self.number).timings | times
            self.folder.add(self.number, encoded(own | files), result=result, timings=timings)
            self.folder.drop_progress(self.number)
            self.folder.store_pick()
            self.folder.write_summary("running")

        self.workers.on_first(write)
        self.overall.epochs_done += result.epochs

    def end_run(self) -> None:
        """Record that this stage is the last. If a further budget has added no stage, it is given up."""

        def write() -> None:
            self.folder.add(self.number, {}, is_last=True)
            if (run := self.folder.run()).budget_from > self.number:
                self.folder.write_run(replace(run, budget_from=self.number))

        self.workers.on_first(write)
