"""Reading a run folder, with every file checked against its checksum and its record. Needs no torch."""

import csv
import hashlib
import io
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import TypeAdapter

from ..errors import InputError
from .machine import file_name_for, this_machine
from .migrations import migrated_files, migrated_manifest, migrated_run
from .records import (
    ARRAYS,
    FORMAT_VERSION,
    TEACHER,
    Cut,
    LogRow,
    Manifest,
    Price,
    Result,
    Run,
    Summary,
    Timings,
)

T = TypeVar("T")
_adapter: Any = cache(TypeAdapter)


class DamagedError(InputError):
    """A file is not what was written."""


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def seal_of(fields: dict[str, Any]) -> str:
    """The checksum that a JSON file carries of its own other fields."""
    return checksum(json.dumps(json.loads(json.dumps(fields)), sort_keys=True).encode())


class RunFiles:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()

    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def stage_path(self, stage: int) -> Path:
        return self.path / f"stage_{stage:02d}"

    def run(self) -> Run:
        if not self.exists():
            raise InputError(f"{self.path} is not a run folder: it has no run.json.")
        return self._record(Run, self.path / "run.json", migrated_run)

    def teacher(self) -> "RunFiles | None":
        """A run of one stage: the outside teacher, as it was measured on this run's samples."""
        if not self.run().config.get("teacher"):
            return None
        if not (kept := RunFiles(self.path / TEACHER)).manifest(0).result and self.manifest(0).result:
            raise DamagedError(f"{kept.path} is missing. Restore it from a copy, or start again.")
        return kept

    def reference(self) -> "RunFiles":
        """The run whose stage 0 speed and quality count against."""
        return self.teacher() or self

    def manifest(self, stage: int) -> Manifest:
        path = self.stage_path(stage) / "stage.json"
        return self._record(Manifest, path, migrated_manifest) if path.exists() else Manifest()

    def summary(self) -> Summary:
        path = self.path / "summary.json"
        return self._record(Summary, path) if path.exists() else Summary()

    def has(self, stage: int, name: str) -> bool:
        manifest = self.manifest(stage)
        return name in manifest.files or name in migrated_files(self, stage, manifest)

    def read(self, stage: int, name: str) -> bytes:
        make = migrated_files(self, stage, self.manifest(stage)).get(name)
        return make() if make else self.stored(stage, name)

    def stored(self, stage: int, name: str) -> bytes:
        path, listed = self.stage_path(stage) / name, self.manifest(stage).files.get(name)
        if not path.is_file() or checksum(content := path.read_bytes()) != listed:
            raise self._damaged(path)
        return content

    def checked(self, stage: int, name: str) -> Path:
        """The path of an intact file, which may be too large to read at once."""
        path = self.stage_path(stage) / name
        if not path.is_file() or file_checksum(path) != self.manifest(stage).files.get(name):
            raise self._damaged(path)
        return path

    def served(self, result: Result) -> bytes | Path:
        """A stage's file, as its runtime opens it."""
        return (self.checked if self.run().generation else self.read)(result.stage, str(result.file))

    def array(self, stage: int, name: str) -> np.ndarray:
        array = np.load(io.BytesIO(self.read(stage, name)))
        if (array.dtype.name, array.ndim) != ARRAYS[name]:
            raise self._damaged(self.stage_path(stage) / name)
        return array

    def plan(self, stage: int) -> list[Cut]:
        """The cuts that lead from stage 0 to this one."""
        if not self.has(stage, "plan.json"):
            return []
        return _adapter(list[Cut]).validate_json(self.read(stage, "plan.json"))

    def prices(self, stage: int) -> list[Price]:
        return _adapter(list[Price]).validate_json(self.read(stage, "prices.json"))

    def layers(self, stage: int) -> dict[str, int]:
        """Each module's own MACs, in forward order."""
        return _adapter(dict[str, int]).validate_json(self.read(stage, "layers.json"))

    def arrays(self, stage: int, name: str) -> dict[str, np.ndarray]:
        """Those of an `.npz` file, or none if the stage has no such file."""
        return dict(np.load(io.BytesIO(self.read(stage, name)))) if self.has(stage, name) else {}

    def channels(self, stage: int) -> dict[str, np.ndarray]:
        return self.arrays(stage, "channels.npz")

    def log(self, stage: int) -> list[LogRow]:
        _, *rows = csv.reader(io.StringIO(self.read(stage, "train_log.csv").decode()))
        return [
            LogRow(int(step), *map(float, row[:3]), *(float(each) if each else None for each in row[3:]))
            for step, *row in rows
        ]

    def results(self) -> list[Result]:
        """One for each finished stage, from stage 0. Refuses work that stands on a lost stage."""
        # A writer may be at work, so whatever shows that a stage has finished is read before the stage.
        listed, folders = len(self._intact_summary().stages), sorted(self.path.glob("stage_[0-9]*"))
        selected = list(self.path.glob("stage_*/policy.npy"))
        results: list[Result] = []
        while result := self.manifest(len(results)).result:
            results.append(result)
        current = self.stage_path(len(results))
        numbers = [int(each.name[6:]) for each in folders if each.name[6:].isdecimal()]
        followed = any(number > len(results) for number in numbers)
        unlisted = current / "policy.npy" in selected and not (current / "stage.json").exists()
        if followed or unlisted or (listed > len(results) and current in folders):
            raise self._damaged(current / "stage.json")
        return results

    def all_results(self) -> list[Result]:
        """As `results`, and the last stages must be there too. Resuming would make those again."""
        listed, results = len(self._intact_summary().stages), self.results()
        if listed > len(results):
            raise self._damaged(self.stage_path(len(results)) / "stage.json")
        return results

    def has_ended(self) -> bool:
        return self.is_last(len(self.results()) - 1) or self._intact_summary().status == "finished"

    def is_last(self, stage: int) -> bool:
        return self.manifest(stage).is_last and stage >= self.run().budget_from

    def _intact_summary(self) -> Summary:
        try:
            return self.summary()
        except DamagedError:
            return Summary()

    def state(self) -> str:
        """It changes when the run gains a stage or another goal, which outdates a machine's pick."""
        weights = [self.manifest(each.stage).files["model.safetensors"] for each in self.results()]
        return seal_of(
            {"weights": weights} | {key: self.run().config[key] for key in ("speedup", "max_drop")}
        )

    def timings_path(self, machine: str) -> Path:
        return self.path / "timings" / file_name_for(machine)

    def timings(self) -> list[Timings]:
        """Of each machine that has timed the run as it is now."""
        found = [self._record(Timings, path) for path in sorted(self.path.glob("timings/[!.]*.json"))]
        return [each for each in found if each.run == self.state()]

    def timings_here(self) -> Timings | None:
        path = self.timings_path(this_machine())
        found = self._record(Timings, path) if path.exists() else None
        return found if found and found.run == self.state() else None

    def result_stage(self) -> int | None:
        """The pick for this machine, if it has timed the run; or else the run's own."""
        return here.result_stage if (here := self.timings_here()) else self.own_result_stage()

    def own_result_stage(self) -> int | None:
        """The pick that was stored last. Before one is, the last stage that held."""
        results = self.results()
        picks = (self.manifest(each.stage).picked for each in reversed(results))
        held = max((each.stage for each in results if each.held), default=None)
        return next((each for each in picks if each is not None), held)

    def verify(self) -> None:
        for stage in range(len(self.results()) + 1):
            for name in self.manifest(stage).files:
                self.checked(stage, name)
        if teacher := self.teacher():
            for name in teacher.manifest(0).files:
                teacher.checked(0, name)

    def _record(self, kind: type[T], path: Path, migrated: Callable[[Any], Any] = dict) -> T:
        try:
            fields = json.loads(path.read_bytes())
            version = fields.get("format_version", 0)
            if version <= FORMAT_VERSION:
                if fields.pop("checksum") != seal_of(fields):
                    raise ValueError("The checksum differs.")
                return _adapter(kind).validate_python(migrated(fields))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self._damaged(path) from error
        raise InputError(
            f"{self.path} has format version {version}, newer than the {FORMAT_VERSION} that this "
            "infoprune reads. Upgrade infoprune to open it."
        )

    def _damaged(self, path: Path) -> DamagedError:
        if path.name == "summary.json":
            cure = f"`infoprune resume {self.path}` writes it anew"
        elif path.parent == self.path / "timings":
            cure = f"Delete it, or write it anew on that machine with `infoprune time {self.path}`"
        elif path.parent == self.path:
            cure = "Restore it from a copy, or start again with another --out"
        else:
            cure = f"Restore it from a copy, or delete {path.parent.name} and later stages, and resume"
        return DamagedError(f"{path} is damaged, missing or was edited. {cure}.")
