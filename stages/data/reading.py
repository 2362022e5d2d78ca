"""Finding the user's images and labels, whatever their format."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from infoprune.errors import InputError, some, suggestion

from ..config.settings import NAMED_DATA, DataSettings
from ..workers.seeds import Draw, generator
from .formats import FORMATS, Source
from .formats.datasets import read_dataset
from .formats.published import read_named
from .splits import Data, Split

_MOST_VALIDATION_IMAGES = 5000


def data_home(config: DataSettings) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(config.data_dir) if config.data_dir else cache / "infoprune"


def read_data(config: DataSettings, seed: int, datasets: dict[str, Any]) -> Data:
    """The splits that `config` names. `datasets` may stand in for `data`, `val` and `test`."""
    data = _read(datasets.get("data", config.data or "digits"), "train", config)
    for role in ("val", "test"):
        if (source := datasets.get(role, getattr(config, role))) is not None:
            other = _read(source, role, config)
            if role not in other.splits:
                raise InputError(
                    f"--{role} {source} holds no {role} split. Point it at the images themselves."
                )
            data.splits[role] = _renumbered(
                other.splits[role], other.classes, data.classes, f"The {role} data"
            )
    if len({split.images.normalised for split in data.splits.values()}) > 1:
        raise InputError(
            "Some splits hold normalised floats and others raw pixels. Give them all in one form."
        )
    if config.classes:
        data = in_class_order(data, list(config.classes), "--classes")
    if "val" not in data.splits and "train" in data.splits:
        train = data.splits["train"]
        held = _held_out(train.labels, config.val_share, seed)
        data = Data(
            data.classes, data.splits | {"train": train.subset(~held), "val": train.subset(held)}, True
        )
    return data


def in_class_order(data: Data, classes: list[str], origin: str) -> Data:
    if len(set(classes)) != len(classes):
        raise InputError(f"{origin} names a class twice.")
    splits = {
        name: _renumbered(split, data.classes, classes, f"Compared with {origin}, the {name} data")
        for name, split in data.splits.items()
    }
    return replace(data, classes=classes, splits=splits)


def _read(source: Any, role: str, config: DataSettings) -> Data:
    if not isinstance(source, str):
        return read_dataset(source, role)
    if source in NAMED_DATA:
        return read_named(source, data_home(config))
    path = Path(source)
    if not path.exists():
        raise InputError(f"The data {path} does not exist.{suggestion(path.name, NAMED_DATA)}")
    for reader in FORMATS.values():
        if data := reader(Source(path, role)):
            return data
    raise InputError(f"{path} is none of: {', '.join(FORMATS)}. Unpack an archive of images first.")


def _renumbered(split: Split, own: list[str], classes: list[str], what: str) -> Split:
    """Match classes by name. Labels that are bare numbers already count in the model's order."""
    number = {name: index for index, name in enumerate(classes)}
    present = [own[label] for label in np.unique(split.labels)]
    if unknown := [name for name in present if name not in number]:
        if own == [str(index) for index in range(len(own))] and len(own) <= len(classes):
            return split
        raise InputError(f"{what} has unknown classes: {some(unknown)}. Known are: {some(classes, 5)}.")
    return replace(split, labels=np.array([number.get(name, -1) for name in own])[split.labels])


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
