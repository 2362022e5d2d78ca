"""Finding the user's samples and labels, whatever their format."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from infoprune.errors import InputError, suggestion

from ..workers.seeds import Draw, generator
from .classes import in_class_order, renumbered
from .config import NAMED_DATA, DataConfig
from .formats import FORMATS, Source
from .formats.datasets import read_dataset
from .formats.published import read_named
from .splits import Data
from .texts.reading import read_texts

_MOST_VALIDATION_IMAGES = 5000


def data_home(config: DataConfig) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(config.data_dir) if config.data_dir else cache / "infoprune"


def read_data(
    config: DataConfig,
    datasets: dict[str, Any],
    role: str = "train",
    task: str = "auto",
    texts: bool = False,
) -> Data:
    """The splits that `config` names. `datasets` may stand in for `data`, `val`, `test` and `model`.

    Data that has no splits of its own is taken as `role`.
    """

    def read(given: Any, role: str, wants_labels: bool) -> Data:
        if texts and (not isinstance(given, str) or given in NAMED_DATA):
            raise InputError("The model reads text. Give --data a table, or a file with one text a line.")
        if not isinstance(given, str):
            found = read_dataset(given, role, datasets.get("model"))
        elif given in NAMED_DATA:
            found = read_named(given, data_home(config))
        else:
            columns = config.input_column, config.label_column
            found = _read_path(Source(Path(given), role, *columns, wants_labels), texts)
        return found if wants_labels else found.without_labels()

    matches = task.startswith("match")
    data = read(datasets.get("data", config.data or "digits"), role, not matches)
    if not data.classes and (task == "classify" or config.classes or config.label_column):
        raise InputError(
            "--task match uses no labels. Leave out --classes and --label-column."
            if matches
            else "The data gives no labels, so --task classify, --classes and --label-column do not apply. "
            "Leave them out, or give class folders or a table of labels."
        )
    for name in ("val", "test"):
        if (given := datasets.get(name, getattr(config, name))) is not None:
            data = _with_split(data, read(given, name, data.has_labels), name, given)
    if len({split.samples.normalised for split in data.splits.values()}) > 1:
        raise InputError(
            "Some splits hold normalised floats and others raw pixels. Give them all in one form."
        )
    return in_class_order(data, list(config.classes), "--classes") if config.classes else data


def _with_split(data: Data, other: Data, name: str, given: object) -> Data:
    if name not in other.splits:
        raise InputError(f"--{name} {given} holds no {name} split. Point it at the samples themselves.")
    if data.classes and not other.classes:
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


def with_validation(data: Data, share: float, seed: int) -> Data:
    """Cuts validation images from the training images if there are none."""
    if "val" in data.splits or "train" not in data.splits:
        return data
    train = data.splits["train"]
    held = _held_out(train.labels, share, seed)
    return replace(
        data, splits=data.splits | {"train": train.subset(~held), "val": train.subset(held)}, val_is_cut=True
    )


def _held_out(labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """A seeded share of each class, which leaves it at least two images for scoring."""
    share = min(share, _MOST_VALIDATION_IMAGES / len(labels))
    order = generator(seed, Draw.SPLIT).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    held = np.zeros(len(labels), bool)
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        held[members[: max(0, min(max(1, round(share * len(members))), len(members) - 2))]] = True
    if not held.any():
        raise InputError("There are too few samples to hold any out. Give a class three, or pass --val.")
    return held
