"""Texts and their labels: one table, or a folder with one for each split."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from infoprune.errors import InputError, some

from ...console import say, warn
from ...workers.process import collector_paused
from ..columns import check_labels, class_order, labels_from, splits_in, titled_label_column
from ..formats import Source
from ..images.listing import entries
from ..labels import labelled, unlabelled
from ..names import SPLIT_NAMES, split_mentioned, split_named
from ..splits import Data, Samples
from ..tables import Table
from .columns import text_columns, titles_with
from .tables import NESTED, SUFFIXES, read_table
from .tokens import Texts

_TEXT_LABEL_TITLES = ("intent", "sentiment", "topic", "emotion", "polarity")
_SHARD = re.compile(r"-\d+-of-\d+.*")


class _Row(NamedTuple):
    split: str
    texts: tuple[str, ...]
    label: str


@collector_paused()
def read_texts(source: Source) -> Data:
    rows: list[_Row] = []
    order = title = None
    for role, path in _files(source):
        table = read_table(path, titles_with(source.input_column, source.label_column))
        inputs = text_columns(table, source.input_column)
        named = (
            table.titled(source.label_column or "") if source.label_column else [titled_label_column(table)]
        )
        split, splits = splits_in(table, [*inputs, *named])
        column = _label_column(table, source, [*inputs, split], role, title) if source.wants_labels else None
        rows += _rows(table, inputs, column, splits or [role] * len(table.lines))
        if column is not None:
            order, title = (
                order or class_order(table, column),
                title or (table.header and table.header[column]),
            )
    if len({len(row.texts) for row in rows}) > 1:
        raise InputError(f"{source.path} has single texts in one table and pairs in another.")
    return _data(rows, order, source.path)


def _files(source: Source) -> list[tuple[str, Path]]:
    kinds = ", ".join(SUFFIXES)
    if source.path.is_file():
        return [(source.role, source.path)]
    tables = [path for path in entries(source.path, folders=False) if path.suffix.lower() in SUFFIXES]
    stems = {path: _SHARD.sub("", path.stem) for path in tables}
    found = []
    for split in SPLIT_NAMES:
        paths = [path for path in tables if split_named(stems[path]) == split]
        paths = paths or [path for path in tables if split_mentioned(stems[path]) == split]
        if len({(stems[path], path.suffix) for path in paths}) > 1:
            raise InputError(
                f"{source.path} has {some(paths)} for one split. Keep one, or pass one as --data."
            )
        found += [(split, path) for path in paths]
    if not found and len(tables) != 1:
        raise InputError(
            f"The model reads text, so {source.path} must hold tables named train, val or test ({kinds}). "
            "Or pass the files themselves as --data, --val and --test."
        )
    return found or [(source.role, tables[0])]


def _label_column(
    table: Table, source: Source, taken: list[int | None], role: str, title: object
) -> int | None:
    """`title` is that of an earlier table's column, for this one to follow."""
    if isinstance(title, str) and table.header and (table.titled(title) or role == "test"):
        return table.titled(title)[0] if table.titled(title) else titled_label_column(table)
    if source.label_column:
        return table.chosen(source.label_column, "--label-column")
    titled = [titled_label_column(table), *table.titled(*_TEXT_LABEL_TITLES)]
    if found := [each for each in titled if each not in (None, *taken)]:
        return found[0]
    # Ids, dates and the like are no labels, and only a title could tell a label from a language.
    repeating = [
        index
        for index, cells in enumerate(table.columns)
        if index not in taken and NESTED not in cells and 1 < len(set(cells)) <= 0.9 * len(cells)
    ]
    if repeating and (table.header or len(repeating) > 1):
        raise table.unclear("it is not clear if a column holds labels. Give --label-column, or --task match.")
    return repeating[0] if repeating else None


def _rows(table: Table, inputs: list[int], column: int | None, splits: list[str]) -> list[_Row]:
    def name(index: int) -> str:
        return table.header[index] if table.header and table.header[index] else str(index + 1)

    labels = [""] * len(splits) if column is None else table.columns[column]
    if len(table.columns) > 1:
        found = "no labels are used" if column is None else f"the labels are in column {name(column)}"
        say(f"{table.path.name}: the texts are in column {' and '.join(map(name, inputs))}; {found}")
    if NESTED in labels:
        raise table.fault(labels.index(NESTED), "a text takes one label. For a tagger, give --task match.")
    if column is not None:
        check_labels(table, column)
    texts = zip(*(table.columns[index] for index in inputs), strict=True)
    rows = list(map(_Row, splits, texts, labels))
    has_test_labels = bool({row.label for row in rows if row.split == "test"} - {"", "-1"})
    rows = [row if row.split != "test" or has_test_labels else row._replace(label="") for row in rows]
    for number, row in enumerate(rows if any(labels) else ()):
        if not row.label and (row.split != "test" or has_test_labels):
            raise table.fault(number, "this text has no label. Add one, or ignore all with --task match.")
    if empty := [line for line, row in zip(table.lines, rows, strict=True) if not any(row.texts)]:
        warn(f"{table.path} has empty texts, which are used as they are. Their lines: {some(empty)}.")
    return rows


def _data(rows: list[_Row], order: list[str] | None, origin: Path) -> Data:
    splits = {split: own for split in SPLIT_NAMES if (own := [row for row in rows if row.split == split])}
    if not any(row.label for row in rows):
        return unlabelled({split: Texts([row.texts for row in own]) for split, own in splits.items()})
    for split in [split for split, own in splits.items() if not all(row.label for row in own)]:
        if split != "test":
            raise InputError(f"{origin} has no labels for its {split} texts. --task match needs none.")
        warn(f"{origin} has no labels for its test texts, so they are not used.")
        del splits[split]
    labels = labels_from([row.label for own in splits.values() for row in own])
    parts = np.split(labels, np.cumsum([len(own) for own in splits.values()])[:-1])
    samples: dict[str, tuple[Samples, np.ndarray]] = {
        split: (Texts([row.texts for row in own]), part)
        for (split, own), part in zip(splits.items(), parts, strict=True)
    }
    if "train" in samples and len(unknown := np.setdiff1d(labels, samples["train"][1])):
        raise InputError(f"{origin} has labels that no training text has: {some(unknown)}.")
    return labelled(samples, origin, order if order and set(order) == set(labels) else None)
