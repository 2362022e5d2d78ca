"""Tables of samples, as spreadsheets, scripts and labelling tools save them."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from infoprune.errors import InputError, some, suggestion

from ...console import warn
from ...text import read_text
from ..labels import number_in
from ..names import IMAGE_SUFFIX, TABLE_SUFFIXES
from . import decoding
from .conll import conll_rows, is_conll
from .decoding import MAX_TABLE_BYTES, SEPARATORS, Row

_MOST_TITLE_ROWS = 10
_SAMPLED_ROWS = 200
_LONGEST_TITLE = 40
_TOTALS = ("total", "totals", "grandtotal", "sum", "average", "mean")
FindsImage = Callable[[str], object]  # Whether a cell names an image file.


class EmptyTableError(InputError):
    """The file holds no samples at all."""


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str] | None
    lines: list[int]
    columns: list[list[str]]
    names: dict[str, list[str]] = field(default_factory=dict)  # By title: what a column's numbers stand for.

    def titled(self, *names: str) -> list[int]:
        """Find the columns whose header is one of these, whatever its case and punctuation."""
        wanted = {_plain(name) for name in names}
        return [index for index, title in enumerate(self.header or ()) if _plain(title) in wanted]

    def title(self, column: int) -> str:
        return self.header[column] if self.header and self.header[column] else str(column + 1)

    def chosen(self, choice: str, flag: str) -> int:
        """Find the column that a user gave by name, or by number from 1."""
        if len(found := self.titled(choice)) == 1:
            return found[0]
        if not found and choice.isdecimal() and 1 <= int(choice) <= len(self.columns):
            return int(choice) - 1
        raise self.unclear(f"{flag} {choice} is none of its columns.{suggestion(choice, self.header or ())}")

    def unclear(self, problem: str) -> InputError:
        titles = [f"{title} " for title in self.header or ()] or [""] * len(self.columns)
        shown = (f"{n + 1}: {titles[n]}({cells[0][:40]!r})" for n, cells in enumerate(self.columns))
        return InputError(f"{self.path}: {problem} The columns and their first values are {some(shown, 20)}.")

    def fault(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {self.lines[row]}: {problem}")


def read_table(
    path: Path, titles: Collection[str], finds_image: FindsImage | None = None, lists: Collection[str] = ()
) -> Table:
    """Read a table, without its empty rows, repeated headers and whatever stands above the header.

    `titles` are those that mark a row as the header. `finds_image` is given for a table of images, in
    which spaces may separate cells and `#` starts a comment. In a text, both are just characters.
    Of a Parquet file's columns of lists, only those under `titles` or `lists` are read.
    """
    if (suffix := path.suffix.lower()) not in TABLE_SUFFIXES:
        raise InputError(f"{path} is no table. It must end in one of {', '.join(TABLE_SUFFIXES)}.")
    known = {_plain(each) for each in titles}
    if suffix == ".parquet":
        rows, names = decoding.parquet_rows(
            path, lambda title: _plain(title) in {*known, *map(_plain, lists)}
        )
        return _table(path, rows[0].cells, rows[1:], len(rows[0].cells), names)
    if suffix == ".xlsx":
        return _below_header(path, decoding.sheet_rows(path), known, finds_image)
    text = read_text(path, MAX_TABLE_BYTES)
    if not text.strip(f"{SEPARATORS} \n"):
        raise EmptyTableError(f"{path} is empty.")
    if "json" in suffix or (not finds_image and is_conll(path, text)):
        rows = decoding.json_rows(path, text) if "json" in suffix else conll_rows(path, text)
        return _table(path, rows[0].cells, rows[1:], len(rows[0].cells))
    separator = decoding.best_separator(text)
    if not finds_image:
        lines = {n: line for n, line in enumerate(text.split("\n"), 1) if line.strip()}
        if suffix == ".txt" and not all("\t" in line for line in [*lines.values()][len(lines) // 2 :]):
            return Table(path, None, [*lines], [[line.strip() for line in lines.values()]])
        if not separator or _is_title(lines[min(lines)], known):
            separator = "," if suffix == ".csv" else "\t"
    return _below_header(path, decoding.separated_rows(path, text, separator or " "), known, finds_image)


def _table(
    path: Path, header: list[str] | None, rows: list[Row], width: int, names: dict | None = None
) -> Table:
    if not rows:
        raise EmptyTableError(f"{path} has a header but no samples." if header else f"{path} is empty.")
    for row in (row for row in rows if any(row.cells[width:])):
        raise InputError(
            f"{path}, line {row.line}: {_width(row)} cells where the table has {width}. Put a value that "
            "holds the separator in quotation marks, or give a .txt file with one text a line."
        )
    columns = [[cells[index] if index < len(cells) else "" for _, cells in rows] for index in range(width)]
    return Table(path, header, [row.line for row in rows], columns, names or {})


def _below_header(path: Path, rows: list[Row], titles: set[str], finds_image: FindsImage | None) -> Table:
    keeps_empty = not finds_image and all(len(row.cells) <= 1 for row in rows)  # Then "" is an empty text.
    rows = [row for row in rows if (row.cells if keeps_empty else any(row.cells))]
    if not (rows := [row for row in rows if not _is_markup(row)]):
        return _table(path, None, [], 0)
    width = Counter(map(_width, rows)).most_common(1)[0][0]
    top = list(enumerate(rows[:_MOST_TITLE_ROWS]))
    titled = [n for n, row in top if sum(_is_title(cell, titles) for cell in row.cells) > 1]
    if finds_image:
        start, has_header = (titled[0], True) if titled else _start_of_images(rows, width, finds_image)
    else:
        start = (titled or [n for n, row in top if _width(row) >= width] or [0])[0]
        has_header = _is_header(path, rows[start:], titles)
        start *= has_header  # A short row may be a text that lacks its label.
    header = rows[start].cells[: _width(rows[start])] if has_header else None
    width = len(header) if header else width
    rows = [row for row in rows[start + has_header :] if width == 1 or row.cells[:width] != header]
    if finds_image:
        rows = [row for row in rows if _width(row) == width or not row.cells[0].startswith("#")]
        for row in (row for row in rows if _swallows_rows(row, finds_image)):
            raise InputError(f"{path}, line {row.line}: a quotation mark runs over other rows. Close it.")
    return _table(path, header, rows[: len(rows) - _ends_in_totals(rows)], width)


def _is_markup(row: Row) -> bool:
    """Whether it is Excel's line that names the separator, or a code fence around a pasted table."""
    return bool(re.fullmatch(r"sep=.?|```\w*", row.cells[0])) and not any(row.cells[1:])


def _ends_in_totals(rows: list[Row]) -> bool:
    """Whether the last row is a spreadsheet's: named so, and with the sum or the mean of a column."""
    if len(rows) < 3 or _plain(next(filter(None, rows[-1].cells), "")) not in _TOTALS:
        return False
    for column, cell in enumerate(rows[-1].cells):
        whole = sum(number_in(row.cells[column]) or 0 for row in rows[:-1] if column < len(row.cells))
        if (last := number_in(cell)) and any(
            math.isclose(last, whole / n, rel_tol=0.01) for n in (1, len(rows) - 1)
        ):
            return True
    return False


def _start_of_images(rows: list[Row], width: int, finds_image: FindsImage) -> tuple[int, bool]:
    """Find the first row that counts, and whether it is a header: a full row above the first image."""
    top = rows[:_SAMPLED_ROWS]
    tests = IMAGE_SUFFIX.search, finds_image  # The cheap one first: the other lists every file.
    first = next((n for test in tests for n, row in enumerate(top) if any(map(test, row.cells))), 1)
    if not (full := [n for n, row in enumerate(top[:first]) if _width(row) >= width]):
        return first, False
    last = rows[full[-1]].cells  # Unless it is like the rows below, and only its image is missing.
    below = {each for row in top[first:] if row.cells != last for each in enumerate(row.cells) if each[1]}
    is_sample = any(each in below or each[1].isdecimal() for each in enumerate(last))
    return (full[0], False) if is_sample else (full[-1], True)


def _swallows_rows(row: Row, finds_image: FindsImage) -> bool:
    later = (re.split(f"[{SEPARATORS}]", line) for cell in row.cells for line in cell.split("\n")[1:])
    return any(len(cells) > 1 and any(map(finds_image, cells)) for cells in later)


def _is_header(path: Path, rows: list[Row], titles: set[str]) -> bool:
    """Judge the first row of texts. A title is short, and does not come again below as a label does."""
    line, cells = rows[0]
    numbered = cells[not cells[0] :]  # As pandas titles columns that have no names.
    if numbered and numbered == list(map(str, range(len(numbered)))):
        return True
    others = [each for _, each in rows[1:] if each != cells]
    below = [{each[column] for each in others if column < len(each)} for column in range(len(cells))]
    repeating = [n for n, values in enumerate(below) if any(values) and 2 * len(values) <= len(others)]
    known = {n for n, cell in enumerate(cells) if _is_title(cell, titles)}
    if len(known) == len(cells) or known - {*repeating}:
        return True
    is_terse = all(len(each) <= _LONGEST_TITLE and len(each.split()) <= 3 for each in cells)
    if len(cells) < 2 or not repeating or not is_terse or any(cells[n] in below[n] for n in repeating):
        return False
    if not known:
        warn(f"{path}: line {line} is taken as the header ({some(cells)}). If it is a sample, add titles.")
    return True


def _is_title(cell: str, titles: set[str]) -> bool:
    return _plain(cell) in titles and not re.search(r"[?!,;|\t]", cell)


def _plain(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold())


def _width(row: Row) -> int:
    return max((index for index, cell in enumerate(row.cells, 1) if cell), default=1)
