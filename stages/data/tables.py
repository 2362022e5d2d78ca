"""Tables of samples, as spreadsheets, scripts and labelling tools save them."""

import csv
import io
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from infoprune.errors import InputError, suggestion

from ..text import read_text

SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".lst", ".list")
MAX_TABLE_BYTES = 256 * 2**20

_SEPARATORS = "\t;,|"  # Of those that fit equally well, the first is taken.
_SAMPLED_ROWS = 200
Row = tuple[int, list[str]]  # With the line that it starts on.


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str] | None
    lines: list[int]
    columns: list[list[str]]

    def titled(self, *names: str) -> list[int]:
        """The columns whose header is one of these, whatever its case and punctuation."""
        return [index for index, title in enumerate(self.header or ()) if _plain(title) in map(_plain, names)]

    def chosen(self, choice: str, flag: str) -> int:
        """The column that a user gave by name, or by number from 1."""
        if len(found := self.titled(choice)) == 1:
            return found[0]
        if not found and choice.isdecimal() and 1 <= int(choice) <= len(self.columns):
            return int(choice) - 1
        raise self.unclear(
            f"{flag} {choice} is not one of its columns.{suggestion(choice, self.header or ())}"
        )

    def unclear(self, problem: str) -> InputError:
        titles = [f"{title} " for title in self.header or ()] or [""] * len(self.columns)
        shown = (f"{n + 1}: {titles[n]}({cells[0][:40]!r})" for n, cells in enumerate(self.columns[:20]))
        return InputError(
            f"{self.path}: {problem} The columns, with their first values, are {', '.join(shown)}."
        )

    def fault(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {self.lines[row]}: {problem}")


def read_table(path: Path) -> Table:
    """Skips empty rows, comments, titles above the header, and repeats of the header."""
    text = read_text(path, MAX_TABLE_BYTES)
    try:
        rows = list(_rows(text, _separator(text)))
    except csv.Error as error:
        raise InputError(
            f"{path} is no table ({error}). Look for a quotation mark that is not closed."
        ) from error
    if not any(cell.strip(_SEPARATORS) for _, cells in rows for cell in cells):
        raise InputError(f"{path} is empty.")
    start = _first_sample([cells for _, cells in rows[: 2 * _SAMPLED_ROWS]])
    width = Counter(len(cells) for _, cells in rows[start:]).most_common(1)[0][0]
    titles = [cells for _, cells in rows[:start] if len(cells) >= width]
    header = titles[-1] if titles else None
    rows = [row for row in rows[start:] if row[1] != header]
    width = len(header) if header else width
    for line, cells in rows:
        if len(cells) > width:
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells where the table has {width}. "
                "Put a value that holds the separator in quotation marks."
            )
    columns = [[cells[index] if index < len(cells) else "" for _, cells in rows] for index in range(width)]
    return Table(path, header, [line for line, _ in rows], columns)


def _plain(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold())


def _rows(text: str, separator: str) -> Iterator[Row]:
    reader, line = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), 1
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells and not re.match(r"# |sep=.?$", separator.join(cells)):
            yield line, _rejoined(cells) if separator == " " else cells
        line = reader.line_num + 1


def _rejoined(words: list[str]) -> list[str]:
    """In a list separated by spaces, a file's name runs to its extension, and a label in words is one."""
    end = next((n for n, word in enumerate(words, 1) if re.search(r"\.[A-Za-z]\w{1,3}$", word)), len(words))
    if end == len(words):
        return words
    rest = words[end:]
    return [" ".join(words[:end]), *(rest if any(map(str.isdecimal, rest)) else [" ".join(rest)])]


def _separator(text: str) -> str:
    best = max(_SEPARATORS, key=lambda each: _fit(text, each))
    return best if _fit(text, best) >= 0.5 or _fit(text, " ") < 0.9 else " "


def _fit(text: str, separator: str) -> float:
    """The share of the rows, past any title, that this separator splits."""
    reader = csv.reader(io.StringIO(text[: 2**16]), delimiter=separator, skipinitialspace=True)
    rows = list(islice((cells for cells in reader if "".join(cells).strip()), _SAMPLED_ROWS))
    return statistics.fmean([len(cells) > 1 for cells in rows[len(rows) // 2 :]] or [0])


def _first_sample(rows: list[list[str]]) -> int:
    """The first row that resembles later ones: a value, or its pattern, comes again in its column."""
    for index, cells in enumerate(rows[:_SAMPLED_ROWS]):
        later = [row for row in rows[index + 1 : index + _SAMPLED_ROWS] if row != cells]
        for column, cell in enumerate(cells):
            below = {row[column] for row in later if column < len(row)} - {""}
            if cell in below or (
                re.search(r"\d|\.\w|[/\\]", cell) and _pattern(cell) in map(_pattern, below)
            ):
                return index
        if any(re.search(r"\.(jpe?g|png|webp|bmp|gif|tiff?|ppm|avif|jp2)$", cell, re.I) for cell in cells):
            return index
    return min(1, len(rows) - 1)


def _pattern(cell: str) -> str:
    return re.sub(r"\d+", "9", re.sub(r"[^\W\d]+", "a", cell))
