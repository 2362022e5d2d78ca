"""Writing a run folder, under a lock."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock

from infoprune.errors import InputError
from infoprune.runs.reader import DamagedError, RunFiles, seal_of
from infoprune.runs.records import Manifest, Run, Status, Summary, Timings

from ..config.urls import without_secrets
from ..console import warn
from ..judge.pick import pick_to_store
from ..judge.summary import summary_of
from .atomic import PARTIAL, Content, write_atomically
from .encoding import json_bytes

_LOCK = ".lock"
_LOCK_WAIT_SECONDS = 2  # Long enough for the workers of a killed launcher to notice and exit.


class RunFolder(RunFiles):
    def check_usable(self) -> None:
        if self.exists() or not self.path.exists():
            return
        if not self.path.is_dir() or any(
            entry.name != _LOCK and not entry.name.endswith(PARTIAL) for entry in self.path.iterdir()
        ):
            raise InputError(f"{self.path} is not empty and is no run folder. Choose another --out.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = filelock.FileLock(self.path / _LOCK, timeout=_LOCK_WAIT_SECONDS)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another infoprune process is writing to {self.path}. Wait for it, or choose another --out."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another --out."
            ) from error
        try:
            for leftover in self.path.rglob(f".*{PARTIAL}"):
                if not leftover.name.startswith(".report.html"):  # `report` writes without the lock.
                    leftover.unlink()
            yield
        finally:
            lock.release()

    def is_being_written(self) -> bool:
        """Probes the lock without creating or changing it."""
        try:
            import fcntl

            with (self.path / _LOCK).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, ImportError):
            return True
        except OSError:
            pass
        return False

    def write_run(self, record: Run) -> None:
        self.write_sealed(self.path / "run.json", record)
        self.write_units()

    def write_units(self) -> None:
        if not self._units_intact():
            if (self.path / "units.json").exists():
                warn(f"{self.path / 'units.json'} was damaged, and is written anew.")
            write_atomically(self.path / "units.json", self._units_bytes())

    def add(self, stage: int, files: dict[str, Content], **entries: Any) -> None:
        """Write the files, and then the manifest that makes them count."""
        manifest = replace(self.manifest(stage), **entries)
        for name, content in files.items():
            manifest.files[name] = write_atomically(self.stage_path(stage) / name, content)
        self.write_sealed(self.stage_path(stage) / "stage.json", manifest)

    def progress_path(self, stage: int) -> Path:
        return self.stage_path(stage) / "progress"

    def drop_progress(self, stage: int, kind: str | None = None) -> None:
        """The checkpoints of one kind, or all."""
        if kind is None:
            shutil.rmtree(self.progress_path(stage), ignore_errors=True)
        for path in self.progress_path(stage).glob(f"{kind}-*"):
            path.unlink()

    def write_summary(self, status: Status, message: str | None = None) -> None:
        try:
            self.summary()
        except DamagedError:
            warn(f"{self.path / 'summary.json'} was damaged, and is written anew.")
        message = message and without_secrets(message)
        self.write_sealed(self.path / "summary.json", summary_of(self, status, message))

    def store_pick(self) -> None:
        if (picked := pick_to_store(self)) is not None:
            self.add(len(self.results()) - 1, {}, picked=picked)

    def is_finished(self) -> bool:
        try:
            summary = self.summary()
        except DamagedError:
            return False
        return (
            summary.status == "finished"
            and len(summary.stages) == len(self.results()) > self.run().budget_from
        )

    def has_report(self) -> bool:
        report = self.path / "report.html"
        return report.is_file() and b"</html>" in report.read_bytes()

    def _units_bytes(self) -> bytes:
        return json_bytes(self.run().units)

    def _units_intact(self) -> bool:
        path = self.path / "units.json"
        return path.is_file() and path.read_bytes() == self._units_bytes()

    def write_sealed(self, path: Path, record: Run | Manifest | Summary | Timings) -> None:
        fields = json.loads(json_bytes(record))
        content = json_bytes(fields | {"checksum": seal_of(fields)})
        if not path.is_file() or path.read_bytes() != content:
            write_atomically(path, content)
