"""Finding the user's samples and labels, whatever their format."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from infoprune.errors import InputError, suggestion
from infoprune.sources.request import OUTPUTS

from ..console import warn
from ..tasks import TASKS
from .classes import in_class_order, places_by_name, renumbered
from .config import NAMED_DATA, DataConfig
from .formats import FORMATS, Source
from .formats.datasets import read_dataset
from .formats.listed import read_texts
from .formats.published import read_named
from .images.scale import with_white
from .labels import Wanted
from .splits import RANKING, Data
from .targets import READERS, Given, with_labels

_SUITS = {
    "multilabel": ["labels"],
    "regress": ["scores", "one"],
    "rank": ["scores", "one"],
    "tag": ["tokens"],
}


def data_home(config: DataConfig) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(config.data_dir) if config.data_dir else cache / "infoprune"


def read_data(
    config: DataConfig,
    datasets: dict[str, Any],
    role: str = "train",
    task: str = "auto",
    texts: bool = False,
    gives: str | None = None,
) -> Data:
    """Read the splits that `config` names.

    Args:
        config: Where the samples are, and how to read them.
        datasets: Objects that stand in for `data`, `val`, `test` and `model`.
        role: The split that data is taken as if it has no splits of its own.
        task: The task's name, which tells whether labels are classes, anything at all, or not used.
        texts: Whether the model reads text.
        gives: What the model is saved as giving, which `auto` follows.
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
        if found.classes and not found.task:
            found = _from_classes(found, given, wanted)
        return found.without_labels() if wanted.reads == "none" and not found.task else found

    reads = "none" if task.startswith("match") else "classes" if task == "auto" else TASKS[task].reads
    wanted = Wanted(reads, config.classes or (), "rank" if task in RANKING else task, gives)
    data = read(datasets.get("data", config.data or "digits"), role, wanted)
    if task == "auto" and data.task and gives not in (None, "embedding", *_SUITS[data.task]):
        raise InputError(
            f"The model gives {OUTPUTS[str(gives)]}, and the data is for --task {data.task}. Pass that to "
            "train a new head, or --task match to keep the model's answers."
        )
    if reads == "none" and (config.classes or config.label_column):
        raise InputError(f"--task {task} uses no labels. Leave out --classes and --label-column.")
    if not data.has_labels and reads != "none" and (task != "auto" or config.classes or config.label_column):
        raise InputError(
            "The data gives no labels, so --task, --classes and --label-column do not apply. "
            "Leave them out, or give class folders or a table of labels."
        )
    # What the training data has as a class is one in the other splits too.
    task = data.task or ("classify" if task == "auto" else task)
    reads = "raw" if data.task and reads != "none" else reads if data.has_labels else "none"
    wanted = Wanted(reads, config.classes or data.classes, task)
    for name in ("val", "test"):
        if (given := datasets.get(name, getattr(config, name))) is not None:
            data = _with_split(data, read(given, name, wanted), name, given)
    data = with_white(_judged_or_not(data) if data.task == "rank" else data, config.white)
    if config.classes and data.task and not data.classes:
        raise InputError(f"--task {data.task} has no classes. Leave out --classes.")
    if len({split.samples.normalised for split in data.splits.values()}) > 1:
        raise InputError("Some splits hold normalised floats and others pixels. Give them all in one form.")
    if not config.classes:
        return data
    return replace(in_class_order(data, list(config.classes), "--classes"), is_listed=True)


def _from_classes(data: Data, origin: object, wanted: Wanted) -> Data:
    """Class folders give each image one label, or as their name a score."""
    if wanted.task not in READERS and (wanted.task, wanted.gives) not in (
        ("auto", "labels"),
        ("auto", "scores"),
    ):
        return data
    names = np.array(data.classes)
    splits = {name: (each.samples, names[each.labels].tolist()) for name, each in data.splits.items()}
    return with_labels(Given(splits, origin), wanted)


def _judged_or_not(data: Data) -> Data:
    """The queries that are used to choose decide. Those for training need no judgements."""
    judged = {
        name: not np.isnan(each.targets["relevance"]).any()
        for name, each in data.splits.items()
        if each.targets is not None
    }
    chooser = next(name for name in ("val", "train", "test") if name in judged)
    if not judged[chooser]:
        if any(judged.values()):
            warn(f"The {chooser} queries are not judged, so no judgements are used. Give --val judged ones.")
        return replace(data, task="match-order")
    if not judged.get("test", True):
        warn("The test queries are not judged, so they are not used.")
    return replace(
        data, splits={name: each for name, each in data.splits.items() if judged[name] or name != "test"}
    )


def _with_split(data: Data, other: Data, name: str, given: object) -> Data:
    if name not in other.splits:
        raise InputError(f"--{name} {given} holds no {name} split. Point it at the samples themselves.")
    if data.has_labels and not other.has_labels:
        raise InputError(f"--{name} {given} has no labels. Give class folders or a table of labels.")
    data, split = _with_gaps_filled(data, other), other.splits[name]
    if data.task == "regress" and data.any_targets.shape[1] != other.any_targets.shape[1]:
        raise InputError(f"--{name} {given} has another number of scores for a sample. See --label-column.")
    split = (
        renumbered(split, other.classes, data.classes, f"The {name} data")
        if data.classes and other.classes
        else split
    )
    return replace(data, splits=data.splits | {name: split})


def _with_gaps_filled(data: Data, other: Data) -> Data:
    """A number that only `other` has is a class too, unless it lies past the last: that is a mistake."""
    if data.task and not (data.numbered or other.numbered):  # A rare tag or label may be in either split.
        places = places_by_name(other.classes, data.classes)
        new = [name for name, place in zip(other.classes, places, strict=True) if place is None]
        return (
            in_class_order(data, data.classes + new, "the other splits")
            if 0 < 2 * len(new) < len(places)
            else data
        )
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
