"""Finding the user's images and labels, whatever their format."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from infoprune.errors import InputError, suggestion
from infoprune.saved.migrations import FORMAT_VERSION

from ..config.settings import NAMED_DATA, DataSettings
from ..workers.seeds import Draw, generator
from .classes import in_class_order, renumbered
from .formats import FORMATS, Source
from .formats.datasets import read_dataset
from .formats.published import read_named
from .splits import Data

_MOST_VALIDATION_IMAGES = 5000


def data_home(config: DataSettings) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(config.data_dir) if config.data_dir else cache / "infoprune"


def read_data(
    config: DataSettings, datasets: dict[str, Any], role: str = "train", first_format: int = FORMAT_VERSION
) -> Data:
    """The splits that `config` names. `datasets` may stand in for `data`, `val` and `test`.

    Data that has no splits of its own is taken as `role`. `first_format` is that of a run being opened.
    """

    def read(given: Any, role: str) -> Data:
        if not isinstance(given, str):
            return read_dataset(given, role)
        if given in NAMED_DATA:
            return read_named(given, data_home(config))
        return _read_path(Source(Path(given), role, config.input_column, config.label_column, first_format))

    data = read(datasets.get("data", config.data or "digits"), role)
    for name in ("val", "test"):
        if (given := datasets.get(name, getattr(config, name))) is not None:
            other = read(given, name)
            if name not in other.splits:
                raise InputError(
                    f"--{name} {given} holds no {name} split. Point it at the images themselves."
                )
            data = _with_gaps_filled(data, other)
            data.splits[name] = renumbered(
                other.splits[name], other.classes, data.classes, f"The {name} data"
            )
    if len({split.images.normalised for split in data.splits.values()}) > 1:
        raise InputError(
            "Some splits hold normalised floats and others raw pixels. Give them all in one form."
        )
    return in_class_order(data, list(config.classes), "--classes") if config.classes else data


def _with_gaps_filled(data: Data, other: Data) -> Data:
    """A number that only `other` has is a class too, unless it lies past the last: that is a mistake."""
    if not (data.numbered and other.numbered) or int(other.classes[-1]) > int(data.classes[-1]):
        return data
    numbers = sorted({*data.classes, *other.classes}, key=int)
    return replace(in_class_order(data, numbers, "the other splits"), numbered=True)


def _read_path(source: Source) -> Data:
    if not source.path.exists():
        raise InputError(f"The data {source.path} does not exist.{suggestion(source.path.name, NAMED_DATA)}")
    for reader in FORMATS.values():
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
        raise InputError("There are too few images to hold any out. Give a class three, or pass --val.")
    return held
