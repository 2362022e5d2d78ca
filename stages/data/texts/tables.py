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

from infoprune.errors import InputError, first_line, import_extra

from ...text import read_text
from ..tables import MAX_TABLE_BYTES, SEPARATORS, Row, Table, plain_title

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".jsonl", ".ndjson", ".json", ".parquet")
_SAMPLED_ROWS = 500
_MOST_TITLE_ROWS = 10
_LONGEST_TITLE = 40
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


def read_table(path: Path, titles: Collection[str]) -> Table:
    """`titles` are those that mark a row as the header."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _of_records(path, list(enumerate(_parquet_records(path), 1)))
    text = read_text(path, MAX_TABLE_BYTES)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _of_records(path, list(_json_records(path, text)))
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"{path} is empty.")
    if suffix == ".txt" and not all("\t" in line for _, line in lines[len(lines) // 2 :]):
        return Table(path, None, [number for number, _ in lines], [[line.strip() for _, line in lines]], [])
    with _long_cells():
        separator = _separator(text, "," if suffix == ".csv" else "\t")
        rows = _unquoted_rows(lines) if separator == "\t" else None
        rows = rows or list(_quoted_rows(path, text, separator))
    rows = [(line, cells) for line, cells in rows if any(cells) and not re.fullmatch("sep=.?", cells[0])]
    if not rows:
        raise InputError(f"{path} is empty.")
    return _of_rows(path, rows, {plain_title(each) for each in titles})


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
    tabs = [line.count("\t") for _, line in lines]
    start = tabs.index(tabs[-1])
    if not tabs[-1] or set(tabs[start:]) != {tabs[-1]} or any('"' in line for _, line in lines[:start]):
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
    widths = [max(index for index, cell in enumerate(cells, 1) if cell) for _, cells in rows]
    usual = Counter(widths).most_common(1)[0][0]
    full = [index for index, width in enumerate(widths[:_MOST_TITLE_ROWS]) if width >= usual] or [0]
    titled = (index for index in full if titles.intersection(map(plain_title, rows[index][1])))
    start = next(titled, full[0])
    header = rows[start][1][: widths[start]] if _is_header(rows, start, titles) else None
    start = start + 1 if header else full[0]
    width = len(header) if header else usual
    kept = [index for index in range(start, len(rows)) if rows[index][1][:width] != header]
    for index in (index for index in kept if widths[index] > width):
        raise InputError(
            f"{path}, line {rows[index][0]}: {widths[index]} cells where the table has {width}. Put a text "
            "that holds the separator in quotation marks, or give a .txt file with one text a line."
        )
    if not kept:
        raise InputError(f"{path} has a header but no texts.")
    padded = ([*rows[index][1], *[""] * width][:width] for index in kept)
    columns = [list(column) for column in zip(*padded, strict=True)]
    return Table(path, header, [rows[index][0] for index in kept], columns, rows[:start])


def _is_header(rows: list[Row], index: int, titles: set[str]) -> bool:
    """A title is short, and does not come again below as a label does."""
    cells = rows[index][1]
    others = [each for _, each in rows[index + 1 :] if each != cells]
    below = [{each[column] for each in others if column < len(each)} for column in range(len(cells))]
    if any(len(cell) > _LONGEST_TITLE or (cell and cell in below[n]) for n, cell in enumerate(cells)):
        return False
    has_labels = any(2 * len(values) <= len(others) for values in below if any(values))
    is_terse = all(len(cell.split()) <= 3 and not cell.isdecimal() for cell in cells)
    return bool(titles.intersection(map(plain_title, cells))) or (has_labels and is_terse)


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
    """Lists and objects are neither texts nor labels, so their columns are left out."""
    fields = [(name, value) for _, record in records for name, value in record.items()]
    nested = {name for name, value in fields if isinstance(value, (list, dict))}
    header = [name for name in dict(fields) if name not in nested]
    if not header:
        raise InputError(f"{path} holds no texts.")
    columns = [
        ["" if each.get(name) is None else str(each[name]).strip() for _, each in records] for name in header
    ]
    return Table(path, header, [number for number, _ in records], columns, [])
