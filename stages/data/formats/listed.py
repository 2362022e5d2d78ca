"""Images that tables list with their labels: one table, or a folder with one for each split."""

from pathlib import Path

import numpy as np

from infoprune.errors import InputError, some

from ...console import warn
from ...workers.process import collector_paused
from ..columns import labels_from
from ..images.files import FileImages
from ..images.listed import Entry, ImageList, ListReader
from ..images.listing import entries
from ..images.locating import Locator
from ..labels import labelled
from ..names import SPLIT_NAMES, split_named
from ..splits import Data, Images
from ..tables import SUFFIXES, EmptyTableError
from . import Source


@collector_paused()
def read(source: Source) -> Data | None:
    if source.path.is_file():
        tables = {source.role: source.path} if source.path.suffix.lower() in SUFFIXES else {}
    else:
        tables = _split_tables(source)
    if not tables:
        return None
    folder = source.path if source.path.is_dir() else source.path.parent
    reader = ListReader(Locator(folder), source.input_column, source.label_column)
    lists: list[ImageList] = []
    for split, path in tables.items():
        try:
            lists.append(reader.read(path, split, lists[0].label_title if lists else None))
        except EmptyTableError as error:
            if lists or source.path.is_file() or not entries(folder, folders=True):
                raise
            warn(f"{error} The folders are read instead.")
            return None
    if len({each.split for one in lists for each in one.entries}) < sum(
        len({each.split for each in one.entries}) for one in lists
    ):
        raise InputError(f"Several tables in {folder} give the same split. Pass one of them as --data.")
    return _data([each for one in lists for each in one.entries], lists[0].class_order, source.path)


def tables_in(folder: Path) -> list[Path]:
    return [path for path in entries(folder, folders=False) if path.suffix.lower() in SUFFIXES]


def _split_tables(source: Source) -> dict[str, Path]:
    """Empty unless the tables cover every split that class folders do."""
    root, named = source.path, tables_in(source.path)
    tables = {split: [path for path in named if split_named(path.stem) == split] for split in SPLIT_NAMES}
    listed = {split for split in tables if tables[split]}
    if not listed & {"train", source.role}:
        return {}
    folders = {path: split for path in entries(root, folders=True) if (split := split_named(path.name))}
    in_classes = {split for path, split in folders.items() if entries(path, folders=True)}
    if "train" in in_classes and in_classes - listed:
        return {}
    for first, second, *_ in (paths for paths in tables.values() if len(paths) > 1):
        raise InputError(f"{root} has both {first.name} and {second.name}. Keep one, or pass one as --data.")
    if others := [path for path, split in folders.items() if split not in listed]:
        warn(f"No table is named for {some(others)}. Pass such images with --val or --test.")
    return {split: paths[0] for split, paths in tables.items() if paths}


def _data(listed: list[Entry], order: list[str] | None, origin: Path) -> Data:
    if not listed:
        raise InputError(f"{origin} has no labels.")
    listed.sort(key=lambda each: str(each.path))  # The order of rows decides nothing.
    labels, splits = labels_from([each.label for each in listed]), np.array([each.split for each in listed])
    samples: dict[str, tuple[Images, np.ndarray]] = {}
    for split in (split for split in SPLIT_NAMES if split in splits):
        rows = np.flatnonzero(splits == split)
        rows = rows[np.argsort(labels[rows], kind="stable")]
        samples[split] = FileImages([listed[row].path for row in rows]), labels[rows]
    if "train" in samples and len(unknown := np.setdiff1d(labels, samples["train"][1])):
        raise InputError(f"{origin} has labels that no training image has: {some(unknown)}.")
    _warn_if_folders_differ(labels, listed, origin)
    return labelled(samples, origin, order if order and set(order) == set(labels) else None)


def _warn_if_folders_differ(labels: np.ndarray, listed: list[Entry], origin: Path) -> None:
    """Without its tables, the folder would give the same classes in another order."""
    pairs = set(zip(labels, (each.path.parent.name for each in listed), strict=True))
    folders = [name for _, name in sorted(pairs)]
    one_level = len({each.path.parent.parent for each in listed}) <= len({each.split for each in listed})
    same_classes = len(set(folders)) == len(folders) == len(set(labels))
    if origin.is_dir() and one_level and same_classes and folders != sorted(folders):
        warn(
            f"The tables put the class folders in the order {some(folders)}, which is taken. For weights "
            "that were trained on the sorted folders, pass the folders themselves as --data, --val and "
            "--test."
        )
