"""Images or texts that tables list: one table, or a folder with one for each split."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from infoprune.errors import InputError, some

from ...console import say, warn
from ...workers.process import collector_paused
from ..images.files import FileImages
from ..images.listing import entries, tables_in
from ..images.locating import Locator
from ..labels import labelled, number_in, unlabelled, values_of
from ..names import SPLIT_NAMES, TABLE_SUFFIXES, split_mentioned, split_named
from ..splits import Data, Split
from ..tables import columns
from ..tables.decoding import NESTED
from ..tables.table import EmptyTableError, Table
from ..texts.tokens import Texts
from . import Source


class _Entry(NamedTuple):
    split: str
    input: Any  # An image's path, or one or two texts.
    label: str
    table: Table
    row: int


def read_texts(source: Source) -> Data:
    if source.path.is_file():
        return _read(source, [(source.role, source.path)], None)
    tables = tables_in(source.path, json=True)
    if not (found := _by_split(tables, among_words=True)) and len(tables) != 1:
        raise InputError(
            f"The model reads text, so {source.path} must hold tables named train, val or test "
            f"({', '.join(TABLE_SUFFIXES)}). Or pass the files themselves as --data, --val and --test."
        )
    return _read(source, found or [(source.role, tables[0])], None)


def read_images(source: Source) -> Data | None:
    """Read a table, or a folder whose tables cover every split that its class folders do."""
    root = source.path
    if root.is_file():
        is_table = root.suffix.lower() in TABLE_SUFFIXES
        return _read(source, [(source.role, root)], Locator(root.parent)) if is_table else None
    tables = _by_split(tables_in(root))
    listed = {split for split, _ in tables}
    folders = {path: split for path in entries(root, folders=True) if (split := split_named(path.name))}
    in_classes = {split for path, split in folders.items() if entries(path, folders=True)}
    if not listed & {"train", source.role} or ("train" in in_classes and in_classes - listed):
        return None
    if others := [path for path, split in folders.items() if split not in listed]:
        warn(f"No table is named for {some(others)}. Pass such images with --val or --test.")
    return _read(source, tables, Locator(root))


def _by_split(tables: list[Path], among_words: bool = False) -> list[tuple[str, Path]]:
    """Pick the tables that are named for a split. Shards such as train-00000-of-00002 go together."""
    stems, found = {path: re.sub(r"-\d+-of-\d+.*", "", path.stem) for path in tables}, []
    for split in SPLIT_NAMES:
        paths = [path for path in tables if split_named(stems[path]) == split]
        paths = paths or [path for path in tables if among_words and split_mentioned(stems[path]) == split]
        if len({(stems[path], path.suffix) for path in paths}) > 1:
            raise InputError(f"There are {some(paths)} for one split. Keep one, or pass one as --data.")
        found += [(split, path) for path in paths]
    return found


@collector_paused()
def _read(source: Source, files: list[tuple[str, Path]], locator: Locator | None) -> Any:
    listed: list[_Entry] = []
    names = title = None
    for role, path in files:
        try:
            table, inputs = columns.table_and_inputs(path, locator, source.input_column, source.label_column)
        except EmptyTableError as error:
            if listed or not (locator and source.path.is_dir() and entries(source.path, folders=True)):
                raise
            return warn(f"{error} The folders are read instead.")
        column, splits = _label_column(table, inputs, source, role, title, bool(locator))
        listed += _entries(table, inputs, column, splits, role, locator)
        if column is not None:
            own = columns.class_names(table, column)
            if names and table.names and own != names:
                raise InputError(f"{path} numbers its classes unlike the other tables. Save all in one way.")
            names, title = names or own, title or (table.header and table.header[column])
    if not locator and len({len(each.input) for each in listed}) > 1:
        raise InputError(f"{source.path} has single texts in one table and pairs in another.")
    return _data(_once_each(listed) if locator else listed, names, source, bool(locator))


def _label_column(
    table: Table, inputs: list[int], source: Source, role: str, title: Any, of_images: bool
) -> tuple[int | None, list[str]]:
    """Find the label's column, and each row's split. An earlier table had its labels under `title`."""
    column = columns.titled_label_column(table)
    is_settled = bool(title and table.header and (table.titled(title) or role == "test"))
    if is_settled:  # A competition's test table may have other columns only.
        column = [*table.titled(title), column][0]
    elif source.label_column:
        column = table.chosen(source.label_column, "--label-column")
    split, splits = columns.split_column(table, [*inputs, column])
    if source.wanted.reads == "none":
        return None, splits
    if column in (None, *inputs):
        column = None if is_settled else columns.untitled_label_column(table, [*inputs, split], of_images)
    return column, splits


def _entries(
    table: Table, inputs: list[int], column: int | None, splits: list[str], role: str, locator: Locator | None
) -> list[_Entry]:
    count = len(table.lines)
    labels = [""] * count if column is None else table.columns[column]
    found = "no labels are used" if column is None else f"the labels are in column {table.title(column)}"
    values: list[Any] = list(zip(*(table.columns[index] for index in inputs), strict=True))
    if locator:
        values = _paths(
            table, inputs[0], splits or [split_mentioned(table.path.stem) or role] * count, locator
        )
        if column is None and len({path.parent.name for path in values}) > 1:
            labels, found = [path.parent.name for path in values], "any labels are the images' folders"
    elif empty := [line for line, texts in zip(table.lines, values, strict=True) if not any(texts)]:
        warn(f"{table.path} has empty texts, which are used as they are. Their lines: {some(empty)}.")
    if len(table.columns) > 1 or any(labels):
        say(f"{table.path.name}: the inputs are in column {' and '.join(map(table.title, inputs))}; {found}")
    splits = splits or [role] * count
    with_labels = {split for split, label in zip(splits, labels, strict=True) if label}
    for row, (split, label) in enumerate(zip(splits, labels, strict=True)):
        if label == NESTED:
            raise table.fault(row, "a sample takes one label. For a tagger or several, give --task match.")
        if not label and split in with_labels:
            raise table.fault(row, "this sample has no label. Add one, or write - to leave it out.")
    return list(map(_Entry, splits, values, labels, [table] * count, range(count)))


def _paths(table: Table, column: int, splits: list[str], locator: Locator) -> list[Path]:
    cells = table.columns[column]
    found = locator.find_all(cells, splits, table.path.stem)
    if missing := [row for row, paths in enumerate(found) if not paths]:
        more = f" {len(missing) - 1:,} more are missing." if len(missing) > 1 else ""
        raise table.fault(missing[0], f"there is no image {cells[missing[0]]!r} below {locator.root}.{more}")
    for row in (row for row, paths in enumerate(found) if len(paths) > 1):
        raise table.fault(row, f"{cells[row]!r} could be {some(found[row])}. Give more of its path.")
    return [paths[0] for paths in found]


def _once_each(listed: list[_Entry]) -> list[_Entry]:
    """Keep each image once in a split, sorted, so that the order of rows decides nothing."""
    seen: dict[tuple[str, Path], _Entry] = {}
    for each in listed:
        if (first := seen.setdefault(each[:2], each)).label != each.label:
            line = first.table.lines[first.row]
            raise each.table.fault(each.row, f"{each.input.name} has another label on line {line}.")
    return sorted(seen.values(), key=lambda each: str(each.input))


def _data(listed: list[_Entry], names: list[str] | None, source: Source, of_images: bool) -> Data:
    splits = {split: own for split in SPLIT_NAMES if (own := [e for e in listed if e.split == split])}
    samples = {
        name: (FileImages if of_images else Texts)([e.input for e in own]) for name, own in splits.items()
    }
    listed = [each for own in splits.values() for each in own]
    if not any(cells := [each.label for each in listed]):
        if of_images and source.wanted.reads != "none":
            raise InputError(f"{source.path} has no labels. Add them, or give --task match.")
        return unlabelled(samples)
    are_numbers = any(number_in(cell) is not None and cell != "-1" for cell in set(cells))
    if source.wanted.reads == "classes":
        cells = values_of(cells, lambda n, text: listed[n].table.fault(listed[n].row, text), source.wanted)
    labels = iter(cells)
    pairs = {name: (samples[name], [next(labels) for _ in own]) for name, own in splits.items()}

    def place(split: str, index: int) -> str:
        _, _, _, table, row = splits[split][index]
        return f"{'' if source.path.is_file() else table.path.name} line {table.lines[row]}".strip()

    fits = names and (are_numbers or set(names) <= set(cells))
    data = labelled(pairs, source.path, names if fits else None, source.wanted, place)
    for name, split in data.splits.items() if "train" in data.splits else ():
        if len(unknown := np.setdiff1d(split.labels, data.splits["train"].labels)):
            shown = some(data.classes[label] for label in unknown)
            raise InputError(f"{source.path} has {name} labels that no training sample has: {shown}.")
    return _in_folder_order(data, are_numbers) if of_images and data.classes else data


def _in_folder_order(data: Data, are_numbers: bool) -> Data:
    """Sort the images by label, so that a table gives the same run as class folders do."""
    splits = {}
    for name, split in data.splits.items():
        assert isinstance(split.samples, FileImages)
        keys = split.labels if are_numbers else np.array(data.classes)[split.labels]
        kept = split.subset(np.argsort(keys, kind="stable"))
        splits[name] = Split.whole(FileImages([split.samples.paths[row] for row in kept.rows]), kept.labels)
    return replace(data, splits=splits)
