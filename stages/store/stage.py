"""One stage's files, as every worker sees them. Only the first worker touches the disk."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.torch
from torch import nn

from infoprune.saved.records import LogRow, Manifest, Result
from infoprune.sources.weights import plain_state

from ..workers.group import Workers
from .atomic import array_bytes
from .checkpoints import Checkpoints
from .folder import RunFolder, log_bytes


@dataclass(frozen=True)
class Stage:
    number: int
    folder: RunFolder
    workers: Workers

    def next(self) -> "Stage":
        return Stage(self.number + 1, self.folder, self.workers)

    def manifest(self) -> Manifest:
        return self.workers.on_first(lambda: self.folder.manifest(self.number))

    def array(self, name: str) -> np.ndarray:
        return self.workers.on_first(lambda: self.folder.array(self.number, name))

    def add(self, arrays: dict[str, np.ndarray], **entries: Any) -> None:
        files = {name: array_bytes(array) for name, array in arrays.items()}
        self.workers.on_first(lambda: self.folder.add(self.number, files, **entries))

    def checkpoints(self, kind: str) -> Checkpoints:
        return Checkpoints(self.folder.progress_path(self.number), kind, self.workers)

    def timing(self, key: str, measure: Callable[[], float]) -> float:
        """Measured once and stored, so that a resumed run decides as an unbroken one would."""
        self.workers.stop_if_asked()
        timings = self.manifest().timings
        if key not in timings:
            timings[key] = self.workers.on_first(measure)
            self.add({}, timings=timings)
        return timings[key]

    def load_weights(self, model: nn.Module) -> None:
        content = self.workers.on_first(lambda: self.folder.read(self.number, "model.safetensors"))
        model.load_state_dict(safetensors.torch.load(content))

    def finish(
        self, model: nn.Module, log: list[LogRow], predictions: np.ndarray, result: Result, is_last: bool
    ) -> None:
        def write() -> None:
            files = {
                "model.safetensors": safetensors.torch.save(plain_state(model)),
                "train_log.csv": log_bytes(log),
                "predictions.npy": array_bytes(predictions.astype(np.int32)),
            }
            self.folder.add(self.number, files, result=result, is_last=is_last)
            self.folder.drop_progress(self.number)
            self.folder.write_summary("running")

        self.workers.on_first(write)
