"""Finding the user's samples and labels, whatever their format."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from infoprune.errors import InputError, suggestion

from ..tasks import TASKS
from .classes import in_class_order, renumbered
from .config import NAMED_DATA, DataConfig
from .formats import FORMATS, Source
from .formats.datasets import read_dataset
from .formats.listed import read_texts
from .formats.published import read_named
from .images.scale import with_white
from .labels import Wanted
from .splits import Data


def data_home(config: DataConfig) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(config.data_dir) if config.data_dir else cache / "infoprune"


def read_data(
    config: DataConfig, datasets: dict[str, Any], role: str = "train", task: str = "auto", texts: bool = False
) -> Data:
    """Read the splits that `config` names.

    Args:
        config: Where the samples are, and how to read them.
        datasets: Objects that stand in for `data`, `val`, `test` and `model`.
        role: The split that data is taken as if it has no splits of its own.
        task: The task's name, which tells whether labels are classes, anything at all, or not used.
        texts: Whether the model reads text.
    """

    def read(given: Any, role: str, wanted: Wanted) -> Data:
        if texts and (not isinstance(given, str) or given in NAMED_DATA):
            raise InputError("The model reads text. Give --data a table, or a file with one text a line.")
        if not isinstance(given, str):
            found = read_dataset(given, role, datasets.get("model"), wanted)
        elif given in NAMED_DATA:
            found = read_named(given, data_home(config))
        else:
            found = _read_path(
                Source(Path(given), role, config.input_column, config.label_column, wanted), texts
            )
        return found.without_labels() if wanted.reads == "none" else found

    reads = "none" if task.startswith("match") else "classes" if task == "auto" else TASKS[task].reads
    wanted = Wanted(reads, config.classes or ())
    data = read(datasets.get("data", config.data or "digits"), role, wanted)
    if reads == "none" and (config.classes or config.label_column):
        raise InputError(f"--task {task} uses no labels. Leave out --classes and --label-column.")
    if not data.has_labels and reads != "none" and (task != "auto" or config.classes or config.label_column):
        raise InputError(
            "The data gives no labels, so --task, --classes and --label-column do not apply. "
            "Leave them out, or give class folders or a table of labels."
        )
    # What the training data has as a class is one in the other splits too.
    wanted = Wanted(reads if data.has_labels else "none", config.classes or data.classes)
    for name in ("val", "test"):
        if (given := datasets.get(name, getattr(config, name))) is not None:
            data = _with_split(data, read(given, name, wanted), name, given)
    data = with_white(data, config.white)
    if len({split.samples.normalised for split in data.splits.values()}) > 1:
        raise InputError("Some splits hold normalised floats and others pixels. Give them all in one form.")
    if not config.classes:
        return data
    return replace(in_class_order(data, list(config.classes), "--classes"), is_listed=True)


def _with_split(data: Data, other: Data, name: str, given: object) -> Data:
    if name not in other.splits:
        raise InputError(f"--{name} {given} holds no {name} split. Point it at the samples themselves.")
    if data.has_labels and not other.has_labels:
        raise InputError(f"--{name} {given} has no labels. Give class folders or a table of labels.")
    data, split = _with_gaps_filled(data, other), other.splits[name]
    split = renumbered(split, other.classes, data.classes, f"The {name} data") if data.classes else split
    return replace(data, splits=data.splits | {name: split})


def _with_gaps_filled(data: Data, other: Data) -> Data:
    """A number that only `other` has is a class too, unless it lies past the last: that is a mistake."""
    if not (data.numbered and other.numbered) or int(other.classes[-1]) > int(data.classes[-1]):
        return data
    numbers = sorted({*data.classes, *other.classes}, key=int)
    return replace(in_class_order(data, numbers, "the other splits"), numbered=True)


def _read_path(source: Source, texts: bool) -> Data:
    if not source.path.exists():
        raise InputError(f"The data {source.path} does not exist.{suggestion(source.path.name, NAMED_DATA)}")
    for reader in [read_texts] if texts else FORMATS.values():
        if data := reader(source):
            return data
    raise InputError(f"{source.path} is none of: {', '.join(FORMATS)}. Unpack an archive of images first.")
