"""One stage's files, as every worker sees them. Only the first worker touches the disk."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import safetensors.torch
from torch import nn

from infoprune.runs.records import Cut, LogRow, Manifest, Result
from infoprune.sources.weights import plain_state

from ..pacing.progress import Overall, Phase
from ..workers.group import Workers
from .checkpoints import Checkpoints
from .encoding import encoded, log_bytes
from .folder import RunFolder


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

    def is_at(self, phase: Phase, fraction: float = 0, is_resumed: bool = False, step: str = "") -> None:
        """Move the progress bar, and tell any audit hook which step is at work."""
        sys.audit("infoprune.step", self.number, step or phase)
        self.overall.at(self.number, phase, fraction, is_resumed)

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

    def load_weights(self, model: nn.Module) -> None:
        content = self.workers.on_first(lambda: self.folder.read(self.number, "model.safetensors"))
        model.load_state_dict(safetensors.torch.load(content))

    def finish(
        self, model: nn.Module, log: list[LogRow], files: dict[str, Any], result: Result, is_last: bool
    ) -> None:
        def write() -> None:
            own = {
                "model.safetensors": safetensors.torch.save(plain_state(model)),
                "train_log.csv": log_bytes(log, result),
            }
            self.folder.add(self.number, encoded(own | files), result=result, is_last=is_last)
            self.folder.drop_progress(self.number)
            self.folder.write_summary("running")

        self.workers.on_first(write)
