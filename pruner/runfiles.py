"""Reading a run folder, with every file checked against its checksum. Needs no torch."""

import hashlib
import io
import json
from pathlib import Path
from typing import Any

import numpy as np

from .errors import InputError

FORMAT_VERSION = 1
Record = dict[str, Any]


class DamagedError(InputError):
    """A file is not what was written."""


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def seal_of(record: Record) -> str:
    """The checksum that a JSON file carries of its own other fields."""
    fields = {key: value for key, value in json.loads(json.dumps(record)).items() if key != "checksum"}
    return checksum(json.dumps(fields, sort_keys=True).encode())


class RunFiles:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def stage_path(self, stage: int) -> Path:
        return self.path / f"stage_{stage:02d}"

    def run(self) -> Record:
        if not self.exists():
            raise InputError(f"{self.path} is not a run folder: it has no run.json.")
        path = self.path / "run.json"
        record = self._json(path)
        version = record.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {version}, newer than the {FORMAT_VERSION} that this "
                "infoprune reads. Upgrade infoprune to open it."
            )
        return self._unsealed(path, record)

    def manifest(self, stage: int) -> Record:
        """The stage's complete files, timings and result. A file that it does not list does not count."""
        path = self.stage_path(stage) / "stage.json"
        return self._unsealed(path, self._json(path)) if path.exists() else {"files": {}}

    def has(self, stage: int, name: str) -> bool:
        return name in self.manifest(stage)["files"]

    def read(self, stage: int, name: str) -> bytes:
        return self._checked(self.stage_path(stage) / name, self.manifest(stage)["files"][name])

    def array(self, stage: int, name: str) -> np.ndarray | None:
        return np.load(io.BytesIO(self.read(stage, name))) if self.has(stage, name) else None

    def results(self) -> list[Record]:
        """One record for each finished stage, from stage 0."""
        results: list[Record] = []
        while result := self.manifest(len(results)).get("result"):
            results.append(result)
        return results

    def result_stage(self) -> int | None:
        """The last finished stage that kept within the allowed loss of accuracy."""
        return max((result["stage"] for result in self.results() if result["held"]), default=None)

    def summary(self) -> Record:
        path = self.path / "summary.json"
        return self._unsealed(path, self._json(path)) if path.exists() else {"status": "running"}

    def verify(self) -> None:
        for stage in range(len(self.results()) + 1):
            for name in self.manifest(stage)["files"]:
                self.read(stage, name)

    def _checked(self, path: Path, expected: str) -> bytes:
        if not path.is_file() or checksum(content := path.read_bytes()) != expected:
            raise self._damaged(path)
        return content

    def _json(self, path: Path) -> Record:
        try:
            record = json.loads(path.read_bytes())
        except ValueError as error:
            raise self._damaged(path) from error
        if not isinstance(record, dict):
            raise self._damaged(path)
        return record

    def _unsealed(self, path: Path, record: Record) -> Record:
        if record.pop("checksum", None) != seal_of(record):
            raise self._damaged(path)
        return record

    def _damaged(self, path: Path) -> DamagedError:
        if path.name == "summary.json":
            cure = f"`infoprune resume {self.path}` writes it anew"
        elif path.parent == self.path:
            cure = "Restore it from a copy, or start again with another --out"
        else:
            cure = f"Restore it from a copy, or delete {path.parent.name} and later stages, and resume"
        return DamagedError(f"{path} is damaged, missing or was edited. {cure}.")
