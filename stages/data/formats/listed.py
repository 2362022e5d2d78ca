"""Images that a table lists with their labels."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from infoprune.errors import InputError, some

from ...console import warn
from ..columns import check_labels, label_column, labels_from, splits_in
from ..images.files import FileImages
from ..images.listing import entries
from ..images.locating import IMAGE_SUFFIX, Locator
from ..labels import labelled
from ..names import split_mentioned, split_named
from ..splits import Data, Images
from ..tables import SUFFIXES, Table, read_table
from . import Source

_INPUT_TITLES = (
    "image",
    "image id",
    "image name",
    "image path",
    "img",
    "file",
    "file name",
    "file path",
    "path",
    "id",
)
_SAMPLED_ROWS = 50

Samples = dict[str, list[tuple[Path, str]]]  # By split: each file with its label.


class _NoImagesError(InputError):
    """The file is no list of images at all."""


def read(source: Source) -> Data | None:
    """A table, or a folder with a table for each split."""
    if source.path.is_file():
        tables = {source.role: source.path} if source.path.suffix.lower() in SUFFIXES else {}
    else:
        tables = _split_tables(source) if source.first_format > 1 else {}
    if not tables:
        return None
    samples: Samples = {}
    locator, label = Locator(next(iter(tables.values())).parent), source.label_column
    for split, path in tables.items():
        try:
            found, label = _samples(read_table(path), split, source, label, locator)
        except _NoImagesError as error:
            if samples or source.path.is_file() or not _class_folders(source.path):
                raise
            warn(f"{error} The folders are read instead.")
            return None
        if repeated := samples.keys() & found.keys():
            raise InputError(
                f"{path} and another table both give the {repeated.pop()} split. Pass one as --data."
            )
        samples |= found
    if not samples:
        raise InputError(f"{source.path} has no labels.")
    return _data(samples, source.path)


def tables_in(folder: Path) -> list[Path]:
    return [path for path in entries(folder, folders=False) if path.suffix.lower() in SUFFIXES]


def _split_tables(source: Source) -> dict[str, Path]:
    tables: dict[str, list[Path]] = {name: [] for name in ("train", "val", "test")}
    for path in tables_in(source.path):
        if split := split_named(path.stem):
            tables[split].append(path)
    listed, in_folders = {name for name in tables if tables[name]}, _class_folders(source.path)
    if not listed & {"train", source.role} or ("train" in in_folders and in_folders - listed):
        return {}
    for paths in tables.values():
        if len(paths) > 1:
            raise InputError(
                f"{source.path} has both {paths[0].name} and {paths[1].name}. Keep one, or pass one as "
                "--data."
            )
    others = [
        path for path in entries(source.path, folders=True) if split_named(path.name) not in (None, *listed)
    ]
    if others:
        warn(f"No table is named for {some(others)}. Pass such images with --val or --test.")
    return {name: paths[0] for name, paths in tables.items() if paths}


def _class_folders(root: Path) -> set[str | None]:
    """The splits whose folders hold further folders."""
    return {split_named(each.name) for each in entries(root, folders=True) if entries(each, folders=True)} - {
        None
    }


def _samples(
    table: Table, role: str, source: Source, label: str | None, locator: Locator
) -> tuple[Samples, str | None]:
    """The table's samples, and the title of its label column, for the other splits' tables to follow."""
    given = source.label_column and table.chosen(source.label_column, "--label-column")
    inputs = (
        table.chosen(source.input_column, "--input-column")
        if source.input_column
        else _input_column(table, locator, given)
    )
    split, splits = splits_in(table, [inputs, *([given] if isinstance(given, int) else [])])
    followed = table.titled(label) if label else []
    column = (
        given if isinstance(given, int) else followed[0] if followed else label_column(table, [inputs, split])
    )
    is_test = role == "test" and source.path.is_dir()
    if is_test and label and table.header and not followed and not source.label_column:
        column = None
    splits = splits or [role] * len(table.lines)
    paths = _paths(table, inputs, splits, locator)
    if column is not None:
        check_labels(table, column)
        labels = table.columns[column]
    else:  # A bare list of paths.
        labels = [path.parent.name for path in paths]
        labels = labels if len(set(labels)) > 1 else [""] * len(paths)
    if (
        not any(label for label, each in zip(labels, splits, strict=True) if each == "test")
        and "test" in splits
    ):
        warn(f"{table.path} has no labels for its test images, so they are not used.")
        splits = ["" if each == "test" else each for each in splits]
    samples: Samples = defaultdict(list)
    seen: dict[tuple[str, Path], int] = {}
    for row, (each, path, name) in enumerate(zip(splits, paths, labels, strict=True)):
        if each and not name:
            raise table.fault(row, f"{table.columns[inputs][row]} has no label.")
        if (first := seen.setdefault((each, path), row)) != row and labels[first] != name:
            raise table.fault(
                row, f"{path.name} has another label on line {table.lines[first]}. An image has one class."
            )
        if each and first == row:
            samples[each].append((path, name))
    if repeats := len(paths) - len(seen):
        warn(f"{table.path} repeats {repeats:,} of its rows. Each image is used once.")
    return samples, label or (table.header[column] if table.header and column is not None else None)


def _input_column(table: Table, locator: Locator, label: object) -> int:
    step = max(1, len(table.lines) // _SAMPLED_ROWS)
    sampled = {index: cells[::step] for index, cells in enumerate(table.columns) if index != label}
    # The cheap signs come first: looking a name up needs a list of every file.
    found = [
        index
        for index, cells in sampled.items()
        if 2 * sum(map(bool, map(IMAGE_SUFFIX.search, cells))) > len(cells)
    ]
    if len(found) != 1:
        hits = {
            index: len({tuple(locator.find(cell)) for cell in sampled[index]} - {()})
            for index in found or sampled
        }
        titled = [index for index in table.titled(*_INPUT_TITLES) if hits.get(index)]
        found = (
            titled if len(titled) == 1 else [index for index in hits if 0 < hits[index] == max(hits.values())]
        )
    if not found:
        raise _NoImagesError(str(table.unclear(f"no column names images in or below {locator.root}.")))
    if len(found) > 1:
        raise table.unclear("several columns may name the image. Name one with --input-column.")
    return found[0]


def _paths(table: Table, column: int, splits: list[str], locator: Locator) -> list[Path]:
    cells = table.columns[column]
    found = [locator.find(cell) for cell in cells]
    # Ids may repeat between train/ and test/. A split with a folder of its own looks only there.
    homes = [
        [path for path in paths if locator.split_of(path) == split]
        for paths, split in zip(found, splits, strict=True)
    ]
    housed = {split for split, paths in zip(splits, homes, strict=True) if paths}
    for row, (cell, split) in enumerate(zip(cells, splits, strict=True)):
        if not locator.as_written(cell) and not split_mentioned(cell.replace("\\", "/").rpartition("/")[0]):
            in_train = [path for path in found[row] if locator.split_of(path) == "train"]
            shared = [path for path in found[row] if locator.split_of(path) is None]
            found[row] = (homes[row] or shared) if split in housed else (in_train or found[row])
    if missing := [row for row, paths in enumerate(found) if not paths]:
        more = f" {len(missing) - 1:,} more are missing." if len(missing) > 1 else ""
        raise table.fault(
            missing[0], f"there is no image {cells[missing[0]]!r} in or below {locator.root}.{more}"
        )
    for row, paths in enumerate(found):
        if len(paths) > 1:
            raise table.fault(row, f"{cells[row]!r} could be {some(paths)}. Give more of its path.")
    return [paths[0] for paths in found]


def _data(samples: Samples, origin: Path) -> Data:
    labels = labels_from([label for pairs in samples.values() for _, label in pairs])
    splits: dict[str, tuple[Images, np.ndarray]] = {}
    for name, pairs in samples.items():
        own, labels = labels[: len(pairs)], labels[len(pairs) :]
        order = np.lexsort(
            (np.array([str(path) for path, _ in pairs]), own)
        )  # The order of rows decides nothing.
        splits[name] = FileImages([pairs[row][0] for row in order]), own[order]
    if "train" in splits and (
        unknown := {each for _, own in splits.values() for each in own} - set(splits["train"][1])
    ):
        raise InputError(f"{origin} has labels that no training image has: {some(sorted(unknown))}.")
    return labelled(splits, origin)
