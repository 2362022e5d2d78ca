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
from .names import IMAGE_SUFFIX, split_named

SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".lst", ".list")
MAX_TABLE_BYTES = 256 * 2**20

SEPARATORS = "\t;,|"  # Of those that fit equally well, the first is taken.
_SAMPLED_ROWS = 200
_END = "\x03"
Row = tuple[int, list[str]]  # With the line that it starts on.


class EmptyTableError(InputError):
    """The file holds no samples at all."""


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str] | None
    lines: list[int]
    columns: list[list[str]]
    above: list[Row]  # Full rows that were taken for titles and the header.

    def titled(self, *names: str) -> list[int]:
        """The columns whose header is one of these, whatever its case and punctuation."""
        wanted = {plain_title(name) for name in names}
        return [index for index, title in enumerate(self.header or ()) if plain_title(title) in wanted]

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


def read_table(path: Path, first_line: int | None = None) -> Table:
    """Skips empty rows, comments, titles and repeated headers. `first_line` says where samples start."""
    text = read_text(path, MAX_TABLE_BYTES)
    try:
        rows = list(_rows(text, _separator(text)))
    except csv.Error as error:
        raise InputError(
            f"{path} is no table: {error}. Look for a quotation mark that is not closed."
        ) from error
    if not any(cell.strip(SEPARATORS) for _, cells in rows for cell in cells):
        raise EmptyTableError(f"{path} is empty.")
    first = [cells for _, cells in rows[: 2 * _SAMPLED_ROWS]]
    start = [line for line, _ in rows].index(first_line) if first_line else _first_sample(first)
    width = Counter(len(cells) for _, cells in rows[start:]).most_common(1)[0][0]
    above = [row for row in rows[:start] if len(row[1]) >= width]
    header = above[-1][1] if above else None
    width = len(header) if header else width
    rows = [
        row for row in rows[start:] if row[1] != header and (len(row[1]) == width or row[1][0][:1] != "#")
    ]
    for line, cells in rows:
        if len(cells) > width:
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells where the table has {width}. "
                "Put a value that holds the separator in quotation marks."
            )
    columns = [[cells[index] if index < len(cells) else "" for _, cells in rows] for index in range(width)]
    return Table(path, header, [line for line, _ in rows], columns, above)


def plain_title(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold())


def _rows(text: str, separator: str) -> Iterator[Row]:
    # An open quotation mark swallows the last line, which is only there to show that.
    reader, line = csv.reader(io.StringIO(f"{text}\n{_END}"), delimiter=separator, skipinitialspace=True), 1
    for cells in reader:
        if cells != [_END] and any(_swallows_rows(cell, cells, separator) for cell in cells if "\n" in cell):
            raise csv.Error(f"a value that starts on line {line} runs over other rows")
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells and cells != [_END] and not re.fullmatch("sep=.?", cells[0]):
            yield line, _rejoined(cells) if separator == " " else cells
        line = reader.line_num + 1


def _swallows_rows(cell: str, row: list[str], separator: str) -> bool:
    later = [line.split(separator) for line in cell.split("\n")[1:]]
    return cell.endswith(_END) or any(len(cells) > 1 and _alike(cells[0], row[0]) for cells in later)


def _rejoined(words: list[str]) -> list[str]:
    """In a list separated by spaces, a file's name runs to its extension, and a label in words is one."""
    end = next((n for n, word in enumerate(words, 1) if re.search(r"\.[A-Za-z]\w{1,3}$", word)), 1)
    if end == len(words) or words[0] == "#":
        return words if words[0] != "#" and len(words) <= 2 else [" ".join(words)]
    rest = words[end:]
    split = [rest.pop()] if len(rest) > 1 and (split_named(rest[-1]) or rest[-1] == "split") else []
    label = rest if all(re.fullmatch(r"[-+.\de]*\d", word) for word in rest) else [" ".join(rest)]
    return [" ".join(words[:end]), *label, *split]


def _separator(text: str) -> str:
    best = max(SEPARATORS, key=lambda each: _fit(text, each))
    return best if _fit(text, best) >= 0.5 or _fit(text, " ") < 0.9 else " "


def _fit(text: str, separator: str) -> float:
    """The share of the rows, past any title, that this separator splits."""
    reader = csv.reader(io.StringIO(text[: 2**16]), delimiter=separator, skipinitialspace=True)
    rows = list(islice((cells for cells in reader if "".join(cells).strip()), _SAMPLED_ROWS))
    return statistics.fmean([len(cells) > 1 for cells in rows[len(rows) // 2 :]] or [0])


def _first_sample(rows: list[list[str]]) -> int:
    """The first row that resembles later ones: a value, or its pattern, comes again in its column."""
    for index, cells in enumerate(rows[:_SAMPLED_ROWS]):
        if len({cell.rstrip("0123456789") for cell in cells}) == 1 < len(cells) and cells[0][:1].isalpha():
            continue  # Titles that a program made up, such as col1, col2.
        later = [row for row in rows[index + 1 : index + _SAMPLED_ROWS] if row != cells]
        for column, cell in enumerate(cells):
            below = {row[column] for row in later if column < len(row)} - {""}
            if cell in below or IMAGE_SUFFIX.search(cell) or any(_alike(cell, each) for each in below):
                return index
    return min(1, len(rows) - 1)


def _alike(one: str, other: str) -> bool:
    """Whether two cells are ids, paths or numbers of one pattern."""
    first, second = (re.sub(r"\d+", "9", re.sub(r"[^\W\d]+", "a", cell)) for cell in (one, other))
    return first == second and re.search(r"9|\.a|[/\\]", first) is not None
