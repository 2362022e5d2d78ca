"""Writing a run folder: one writer, and no file under its final name before it is complete."""

import io
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import numpy as np

from infoprune.errors import InputError, RunError
from infoprune.runfiles import DamagedError, Record, RunFiles, checksum, seal_of

from .console import warn

_LOCK = ".lock"
_PARTIAL = ".partial"
_LOCK_WAIT_SECONDS = 2  # Long enough for the workers of a killed launcher to notice and exit.


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}{_PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise RunError(
            f"Could not write {path}: {error.strerror}. Nothing saved earlier is lost; "
            "make room or fix the permissions, and run the same command again."
        ) from error
    with suppress(OSError):  # Makes the rename last; not every file system can sync a folder.
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def array_bytes(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=1, allow_nan=False) + "\n").encode()


class RunFolder(RunFiles):
    def check_usable(self) -> None:
        if self.exists() or not self.path.exists():
            return
        if not self.path.is_dir() or any(
            entry.name != _LOCK and not entry.name.endswith(_PARTIAL) for entry in self.path.iterdir()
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
            for leftover in self.path.rglob(f".*{_PARTIAL}"):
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

    def write_run(self, record: Record) -> None:
        self._write_sealed(self.path / "run.json", record)
        if not self._units_intact():
            if (self.path / "units.json").exists():
                warn(f"{self.path / 'units.json'} was damaged, and is written anew.")
            write_atomically(self.path / "units.json", _json_bytes(record["units"]))

    def add(self, stage: int, files: dict[str, bytes], **entries: object) -> None:
        """Write the files, and then the manifest that makes them count."""
        manifest: Record = self.manifest(stage) | entries
        for name, content in files.items():
            write_atomically(self.stage_path(stage) / name, content)
            manifest["files"][name] = checksum(content)
        self._write_sealed(self.stage_path(stage) / "stage.json", manifest)

    def progress_path(self, stage: int) -> Path:
        return self.stage_path(stage) / "progress"

    def drop_progress(self, stage: int) -> None:
        shutil.rmtree(self.progress_path(stage), ignore_errors=True)

    def write_summary(self, status: str, message: str | None = None) -> None:
        self._write_sealed(self.path / "summary.json", self._summary(status, message))

    def is_complete(self) -> bool:
        """Whether the run has finished and every file derived from its stages is in order."""
        try:
            finished = self.summary() == self._summary("finished", None)
        except DamagedError:
            warn(f"{self.path / 'summary.json'} was damaged, and is written anew.")
            return False
        return finished and self._units_intact() and (self.path / "report.html").is_file()

    def _summary(self, status: str, message: str | None) -> Record:
        return {
            "status": status,
            "message": message,
            "result_stage": self.result_stage(),
            "stages": self.results(),
        }

    def _units_intact(self) -> bool:
        path = self.path / "units.json"
        return path.is_file() and path.read_bytes() == _json_bytes(self.run()["units"])

    def _write_sealed(self, path: Path, record: Record) -> None:
        content = _json_bytes(record | {"checksum": seal_of(record)})
        if not path.is_file() or path.read_bytes() != content:
            write_atomically(path, content)
