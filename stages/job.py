"""Everything that a run works with, gathered and checked before any work begins."""

from dataclasses import dataclass

from torch import Tensor, nn

from infoprune.runfiles import Record
from infoprune.structure.branches import Structure
from infoprune.units import Unit

from .checkpoints import Checkpoints
from .config import Config
from .data.base import Data
from .data.feed import Feed
from .folder import RunFolder
from .targets import Target
from .workers import Workers


@dataclass
class Job:
    config: Config
    workers: Workers
    folder: RunFolder  # Only the first worker may touch it.
    record: Record  # What `run.json` holds.
    data: Data
    feeds: dict[str, Feed]
    original: nn.Module  # On the device. It has stage 0's weights once that stage has finished.
    structure: Structure  # Of the original.
    example: Tensor
    units: list[Unit]
    target: Target

    @property
    def val_flatters(self) -> bool:
        """Whether the starting weights may have been trained on the validation images."""
        return bool(self.record["val_flatters"])

    @property
    def names(self) -> list[str]:
        return [unit.name for unit in self.units]

    def checkpoints(self, stage: int, kind: str) -> Checkpoints:
        return Checkpoints(self.folder.progress_path(stage), kind, self.workers)
