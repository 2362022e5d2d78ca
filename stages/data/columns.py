"""Which columns of a table hold the label and the split, and what their cells mean."""

import re
import unicodedata
from collections import Counter

import numpy as np

from infoprune.errors import some

from ..console import say, warn
from .names import likeness, split_named
from .tables import Table

# By preference.
_LABEL_TITLES = (
    ("label", "labels", "target", "y"),
    ("class", "category", "label name", "class name", "category name", "choice"),
    ("label id", "class id", "category id", "class index"),
)
_NO_VALUE = re.compile(r"n/?a|nan|null|none|-?inf|[-?]", re.IGNORECASE)
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_SPLIT_TITLES = ("split", "set", "subset", "partition", "data set", "phase", "usage")


def splits_in(table: Table, taken: list[int]) -> tuple[int | None, list[str]]:
    """The column that gives each row's split, if any does, and those splits."""
    for column in table.titled("is valid", "is val"):
        return column, ["val" if cell.lower() in ("true", "1") else "train" for cell in table.columns[column]]
    for column, cells in enumerate(table.columns):
        if column in taken:
            continue
        named = {cell: split_named(cell) for cell in set(cells)}
        titled = column in table.titled(*_SPLIT_TITLES)
        if any(named.values()) if titled else all(named.values()) and "train" in named.values():
            for row, cell in enumerate(cells):
                if not named[cell]:
                    raise table.fault(row, f"the split {cell!r} is not train, val or test.")
            return column, [str(named[cell]) for cell in cells]
        if titled and len(table.columns) > 2:
            raise table.fault(0, f"the split {cells[0]!r} is not train, val or test.")
    return None, []


def label_column(table: Table, taken: list[int | None]) -> int | None:
    """None if no column is left."""
    left = [index for index, cells in enumerate(table.columns) if index not in taken and any(cells)]
    for titles in _LABEL_TITLES:
        if len(found := [index for index in table.titled(*titles) if index in left]) == 1:
            rivals = [index for each in _LABEL_TITLES for index in table.titled(*each) if index in left]
            if all(_determines(table.columns[found[0]], table.columns[other]) for other in rivals):
                return found[0]
    # Row numbers and ids are no labels.
    left = [index for index in left if len(set(table.columns[index])) < len(table.lines)] or left
    if len(left) <= 1:
        return left[0] if left else None
    for index in left if table.header is None else ():
        cells = table.columns[index]
        if 2 * len(set(cells)) <= len(cells) and all(
            _determines(cells, table.columns[other]) for other in left
        ):
            say(f"{table.path.name}: column {index + 1} is the finest label; --label-column picks another")
            return index
    raise table.unclear("it is not clear which column is the label. Name it with --label-column.")


def _determines(fine: list[str], coarse: list[str]) -> bool:
    return len(set(zip(fine, coarse, strict=True))) == len(set(fine))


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
