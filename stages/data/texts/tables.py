"""Files of texts as tables. Unlike a file's name, a text may hold any separator, quote or line break."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from infoprune.errors import InputError, first_line, import_extra, some

from ...console import warn
from ...text import read_text
from ..tables import MAX_TABLE_BYTES, SEPARATORS, Row, Table, plain_title

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".jsonl", ".ndjson", ".json", ".parquet")
NESTED = "[…]"  # Stands for a list or an object, which is neither a text nor a label.
_SAMPLED_ROWS = 500
_MOST_TITLE_ROWS = 10
_LONGEST_TITLE = 40
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


def read_table(path: Path, titles: Collection[str]) -> Table:
    """`titles` are those that mark a row as the header."""
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise InputError(f"The model reads text, so {path} must end in one of {', '.join(SUFFIXES)}.")
    if suffix == ".parquet":
        return _of_records(path, list(enumerate(_parquet_records(path), 1)))
    text = read_text(path, MAX_TABLE_BYTES)
    if suffix in (".jsonl", ".ndjson", ".json"):
        if text.lstrip().startswith("["):
            return _of_records(path, list(enumerate(_listed_records(path, text), 1)))
        return _of_records(path, list(_json_records(path, text)))
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"{path} is empty.")
    if suffix == ".txt" and not all("\t" in line for _, line in lines[len(lines) // 2 :]):
        return Table(path, None, [number for number, _ in lines], [[line.strip() for _, line in lines]], [])
    known, usual = {plain_title(each) for each in titles}, "," if suffix == ".csv" else "\t"
    with _long_cells():
        separator = usual if _is_title(lines[0][1], known) else _separator(text, usual)
        rows = _unquoted_rows(lines) if separator == "\t" else None
        rows = rows or list(_quoted_rows(path, text, separator))
    is_single = all(len(cells) <= 1 for _, cells in rows)  # Then "" is an empty text, and no empty row.
    rows = [
        row
        for row in rows
        if (row[1] if is_single else any(row[1])) and not re.fullmatch("sep=.?", row[1][0])
    ]
    if not rows:
        raise InputError(f"{path} is empty.")
    return _of_rows(path, rows, known)


@contextmanager
def _long_cells() -> Iterator[None]:
    before = csv.field_size_limit(MAX_TABLE_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _separator(text: str, usual: str) -> str:
    """The one that splits the most rows into the same number of cells."""

    def fit(separator: str) -> float:
        rows = islice(csv.reader(io.StringIO(text), delimiter=separator), _SAMPLED_ROWS)
        widths = Counter(len(cells) for cells in rows if "".join(cells).strip())
        return max((count for width, count in widths.items() if width > 1), default=0) / max(
            1, widths.total()
        )

    best = max((usual, *SEPARATORS), key=fit)
    return best if fit(best) > 0.5 else usual


def _unquoted_rows(lines: list[tuple[int, str]]) -> list[Row] | None:
    """Where each line is a whole row, as in GLUE's files, a quotation mark may be part of the text."""
    tabs = Counter(line.count("\t") for _, line in lines).most_common(1)[0][0]
    if not tabs or any('"' in line and line.count("\t") != tabs for _, line in lines):
        return None

    def bare(cell: str) -> str:
        return whole[1].replace('""', '"').strip() if (whole := _QUOTED.fullmatch(cell)) else cell

    return [(number, [bare(cell.strip()) for cell in line.split("\t")]) for number, line in lines]


def _quoted_rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    reader, line = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}. Close the quotation mark, and double those inside a text."
        ) from error


def _of_rows(path: Path, rows: list[Row], titles: set[str]) -> Table:
    """Only what stands above a header is skipped, and a header that is a guess is announced."""
    widths = [max((index for index, cell in enumerate(cells, 1) if cell), default=1) for _, cells in rows]
    usual = Counter(widths).most_common(1)[0][0]
    first = range(min(len(rows), _MOST_TITLE_ROWS))
    sure = (n for n in first if sum(_is_title(cell, titles) for cell in rows[n][1]) > 1)
    place = next(sure, next((n for n in first if widths[n] >= usual), 0))
    header = rows[place][1][: widths[place]] if _is_header(path, rows[place:], titles) else None
    width = len(header) if header else usual
    kept = range(place + 1 if header else 0, len(rows))
    body = [rows[n] for n in kept if width == 1 or rows[n][1][:width] != header]
    for index in (index for index in kept if widths[index] > width):
        raise InputError(
            f"{path}, line {rows[index][0]}: {widths[index]} cells where the table has {width}. Put a text "
            "that holds the separator in quotation marks, or give a .txt file with one text a line."
        )
    if not body:
        raise InputError(f"{path} has a header but no texts.")
    padded = ([*cells, *[""] * width][:width] for _, cells in body)
    columns = [list(column) for column in zip(*padded, strict=True)]
    return Table(path, header, [line for line, _ in body], columns, rows[: kept.start])


def _is_title(cell: str, titles: set[str]) -> bool:
    return plain_title(cell) in titles and not re.search(r"[?!,;|\t]", cell)


def _is_header(path: Path, rows: list[Row], titles: set[str]) -> bool:
    """Of the first row. A title is short, and does not come again below as a label does."""
    line, cells = rows[0]
    numbered = cells[not cells[0] :]  # As pandas titles columns that have no names.
    if (numbered and numbered == list(map(str, range(len(numbered))))) or all(
        _is_title(each, titles) for each in cells
    ):
        return True
    others = [each for _, each in rows[1:] if each != cells]
    below = [{each[column] for each in others if column < len(each)} for column in range(len(cells))]
    repeating = [n for n, values in enumerate(below) if any(values) and 2 * len(values) <= len(others)]
    if any(_is_title(cell, titles) for n, cell in enumerate(cells) if n not in repeating):
        return True
    is_terse = all(len(each) <= _LONGEST_TITLE and len(each.split()) <= 3 for each in cells)
    if len(cells) < 2 or not repeating or not is_terse or any(cells[n] in below[n] for n in repeating):
        return False
    if not any(_is_title(cell, titles) for cell in cells):
        cure = "If it is a sample, put titles above it."
        warn(f"{path}: line {line} is taken as the header ({some(cells)}). {cure}")
    return True


def _listed_records(path: Path, text: str) -> list[dict[str, Any]]:
    try:
        records = json.loads(text)
    except ValueError as error:
        raise InputError(f"{path} starts as a JSON list, but is none ({error}).") from error
    if not all(isinstance(each, dict) for each in records):
        raise InputError(f'{path} must list objects, such as {{"text": "..."}}.')
    return records


def _json_records(path: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(text.split("\n"), 1):
        try:
            record = json.loads(line) if line.strip() else {}
        except ValueError:
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {number}: JSON Lines needs one whole object on each line.")
        if record:
            yield number, record


def _parquet_records(path: Path) -> list[dict[str, Any]]:
    parquet = import_extra("pyarrow.parquet", "hf")
    try:
        file = parquet.ParquetFile(path)
        size = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
        if size <= MAX_TABLE_BYTES:
            return file.read().to_pylist()
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is no readable Parquet file ({first_line(error)}).") from error
    raise InputError(f"{path} unpacks to over the limit of {MAX_TABLE_BYTES >> 20} MiB for such a file.")


def _of_records(path: Path, records: list[tuple[int, dict[str, Any]]]) -> Table:
    def cell(value: Any) -> str:
        return "" if value is None else NESTED if isinstance(value, (list, dict)) else str(value).strip()

    if not (header := list(dict.fromkeys(name for _, record in records for name in record))):
        raise InputError(f"{path} holds no texts.")
    columns = [[cell(each.get(name)) for _, each in records] for name in header]
    return Table(path, header, [number for number, _ in records], columns, [])
