"""Which columns of a table hold the label and the split, and what their cells mean."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np

from infoprune.errors import some

from ..console import warn
from .names import likeness, split_mentioned, split_named
from .tables import Table

LABEL_TITLES = (  # By preference.
    ("label", "labels", "target"),
    ("class", "category", "label name", "class name", "category name", "choice"),
    ("label id", "class id", "category id", "class index"),
)
_OTHER_TITLES = ("fold", "kfold", "index", "width", "height", "size", "weight", "source")
_SPLIT_TITLES = ("split", "subset", "partition")
_FLAG_TITLES = {  # With the splits for true and for false.
    ("val", "train"): ("is valid", "is val", "is validation"),
    ("test", "train"): ("is test",),
    ("train", "test"): ("is train", "is training", "is training image"),
}
_TRUTH = dict.fromkeys(["true", "yes", "1", "1.0"], 0) | dict.fromkeys(["false", "no", "0", "0.0"], 1)
_MOST_SPLIT_VALUES = 12
_NO_VALUE = re.compile(r"n/?a|nan|null|none|-?inf|[-?]", re.IGNORECASE)
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])|nan|NaN")


def splits_in(table: Table, taken: Collection[int | None]) -> tuple[int | None, list[str]]:
    """The column that gives each row's split, if any does, and those splits."""

    def read(column: int, meanings: Mapping[str, str | None], wanted: str) -> tuple[int, list[str]]:
        for row, cell in enumerate(table.columns[column]):
            if not meanings.get(cell):
                raise table.fault(row, f"the split {cell!r} is not {wanted}.")
        return column, [str(meanings[cell]) for cell in table.columns[column]]

    for splits, titles in _FLAG_TITLES.items():
        for column in table.titled(*titles):
            known = {cell for cell in table.columns[column] if cell.lower() in _TRUTH}
            return read(column, {cell: splits[_TRUTH[cell.lower()]] for cell in known}, "true or false")
    for column, cells in enumerate(table.columns):
        if column in taken or len(values := set(cells)) > _MOST_SPLIT_VALUES:
            continue
        named = {split_named(cell) for cell in values}
        if (
            column in table.titled(*_SPLIT_TITLES)
            or named == {"train"}
            or len(named - {None}) > 1
            or (column in table.titled("set", "usage", "data set", "phase", "mode") and any(named))
        ):
            return read(column, {cell: split_mentioned(cell) for cell in values}, "train, val or test")
    return None, []


def titled_label_column(table: Table) -> int | None:
    """The column that is titled like a label, unless another so titled says more."""
    titled = [
        [index for index in table.titled(*titles) if any(table.columns[index])] for titles in LABEL_TITLES
    ]
    for found in titled:
        if len(found) == 1 and all(_determines(table, found[0], other) for each in titled for other in each):
            return found[0]
    return None


def label_column(table: Table, taken: Collection[int | None]) -> int | None:
    """None if no column is left."""
    if (titled := titled_label_column(table)) not in (None, *taken):
        return titled
    taken = [*taken, *table.titled(*_OTHER_TITLES)]
    left = [index for index, cells in enumerate(table.columns) if index not in taken and any(cells)]
    # Row numbers and ids are no labels.
    left = [index for index in left if len(set(table.columns[index])) < len(table.lines)] or left
    if len(left) <= 1:
        return left[0] if left else None
    for index in left if table.header is None else ():
        repeats = 2 * len(set(table.columns[index])) <= len(table.lines)
        if repeats and all(_determines(table, index, other) for other in left):
            return index  # The finest of several levels.
    raise table.unclear("it is not clear which column is the label. Name it with --label-column.")


def class_order(table: Table, column: int) -> list[str] | None:
    """A column's names in the order of their numbers, if another column titled like a label numbers them."""
    for other in table.titled(*(title for titles in LABEL_TITLES for title in titles)):
        numbers = {
            name: _number(cell)
            for name, cell in zip(table.columns[column], table.columns[other], strict=True)
            if name
        }
        if other != column and None not in numbers.values() and _determines(table, other, column):
            return sorted(numbers, key=lambda name: numbers[name] or 0)
    return None


def _determines(table: Table, fine: int, coarse: int) -> bool:
    pairs = set(zip(table.columns[fine], table.columns[coarse], strict=True))
    return len(pairs) == len(set(table.columns[fine]))


def check_labels(table: Table, column: int) -> None:
    """Refuse what a spreadsheet or script leaves where it had no label."""
    counts = Counter(cell for cell in table.columns[column] if cell)
    words = {cell for cell in counts if _number(cell) is None}
    are_numbers = 5 * sum(counts[cell] for cell in words) < counts.total()
    strays = {cell for cell in words if are_numbers and (counts[cell] == 1 or _NO_VALUE.fullmatch(cell))}
    for row, cell in enumerate(table.columns[column]):
        if cell in strays or _SPREADSHEET_ERROR.fullmatch(cell):
            raise table.fault(row, f"{cell!r} is no label like the others. Correct or remove the row.")


def _number(cell: str) -> float | None:
    is_number = re.fullmatch(r"[-+]?\d{1,15}([.,]\d+)?(e[-+]\d\d)?", cell, re.IGNORECASE)
    return float(cell.replace(",", ".")) if is_number else None


def labels_from(cells: list[str]) -> np.ndarray:
    """Numbers if all are, as a spreadsheet may write them. Spellings of one name become its commonest."""
    counts = Counter(cells)
    if None not in (values := {cell: _number(cell) for cell in counts}).values():
        numbers = np.array([values[cell] for cell in cells])
        return numbers.astype(np.int64) if (numbers % 1 == 0).all() else numbers
    usual: dict[str, str] = {}
    spelling = {}
    for cell in sorted(counts, key=lambda cell: (-counts[cell], cell)):
        composed = unicodedata.normalize("NFC", cell)
        spelling[cell] = usual.setdefault(likeness(cell) if len(composed) > 1 else composed, composed)
    if merged := [
        f"{cell!a} as {name!a}" for cell, name in spelling.items() if cell != name and name in counts
    ]:
        warn(f"Labels that are written alike are taken as one class: {some(merged)}.")
    return np.array([spelling[cell] for cell in cells])
