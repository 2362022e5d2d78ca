"""Unfinished work of one kind, saved as the last two checkpoints, each named with its checksum."""

import io
from pathlib import Path
from typing import Any

import torch

from infoprune.runs.reader import checksum

from ..console import warn
from ..workers.group import Workers
from .atomic import write_atomically

_DIGITS = 16


class Checkpoints:
    def __init__(self, directory: Path, kind: str, workers: Workers) -> None:
        self.directory, self.kind, self.workers = directory, kind, workers

    def save(self, position: int, state: dict[str, Any]) -> None:
        if not self.workers.is_first:
            return
        buffer = io.BytesIO()
        torch.save(state, buffer)
        content = buffer.getvalue()
        path = self.directory / f"{self.kind}-{position:09d}-{checksum(content)[:_DIGITS]}.pt"
        write_atomically(path, content)
        earlier = [other for other in self._paths() if other.name < f"{self.kind}-{position:09d}"]
        for other in set(self._paths()) - {path, *earlier[-1:]}:
            other.unlink()

    def latest(self) -> dict[str, Any] | None:
        content = self.workers.on_first(self._latest_intact)
        return None if content is None else torch.load(io.BytesIO(content), "cpu", weights_only=True)

    def _latest_intact(self) -> bytes | None:
        paths = self._paths()
        while paths:
            path = paths.pop()
            content = path.read_bytes()
            if path.stem.endswith(checksum(content)[:_DIGITS]):
                return content
            instead = "the checkpoint before it" if paths else f"the start of this stage's {self.kind}"
            warn(f"{path} is damaged. Going on from {instead}.")
            path.unlink()
        return None

    def _paths(self) -> list[Path]:
        return sorted(self.directory.glob(f"{self.kind}-*.pt"))
