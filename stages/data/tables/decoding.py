"""From a file to rows of text cells, by csv, json, pyarrow and openpyxl."""

import csv
import io
import json
import re
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from infoprune.errors import InputError, import_extra, some

from ..names import split_named
from ..packed import check_size, check_zip_size, unpacking
from .lists import Listed

MAX_TABLE_BYTES = 256 * 2**20  # As unpacked.
SEPARATORS = "\t;,|"  # Of those that fit equally well, the first is taken.
NESTED = "[…]"  # Stands for an object, a list of lists or raw bytes, which is neither a text nor a label.
_CELL_BYTES = 8  # What even an empty cell takes in memory.
_JSON_FORM = 'Give one object such as {"text": "..."} on each line, or all in one list.'
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


class Row(NamedTuple):
    line: int  # That it starts on.
    cells: list[str]


def best_separator(text: str) -> str | None:
    """Find the one that splits most rows into the same number of cells."""

    def fit(separator: str) -> float:
        reader = csv.reader(io.StringIO(text[: 2**17]), delimiter=separator, skipinitialspace=True)
        widths = Counter(len(cells) for cells in islice(reader, 500) if "".join(cells).strip())
        return max((count / widths.total() for width, count in widths.items() if width > 1), default=0)

    best = max(SEPARATORS, key=fit)
    return best if fit(best) > 0.5 else None


def separated_rows(path: Path, text: str, separator: str) -> list[Row]:
    if separator == "\t" and (rows := _unquoted_rows(text)):
        return rows
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    rows, line, usual_limit = [], 1, csv.field_size_limit(MAX_TABLE_BYTES)
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            rows.append(Row(line, _rejoined([*filter(None, cells)]) if separator == " " else cells))
            line = reader.line_num + 1
    except csv.Error as error:
        cure = "Close the quotation mark, and double those inside a value."
        raise InputError(f"{path}, line {line}: {error}. {cure}") from error
    finally:
        csv.field_size_limit(usual_limit)
    return rows


def _unquoted_rows(text: str) -> list[Row] | None:
    """Where each line is a whole row, as in GLUE's files, a quotation mark may be part of the text."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    tabs = Counter(line.count("\t") for _, line in lines).most_common(1)[0][0]
    if not tabs or any('"' in line and line.count("\t") != tabs for _, line in lines):
        return None

    def bare(cell: str) -> str:
        return whole[1].replace('""', '"').strip() if (whole := _QUOTED.fullmatch(cell)) else cell

    return [Row(number, [bare(cell.strip()) for cell in line.split("\t")]) for number, line in lines]


def _rejoined(words: list[str]) -> list[str]:
    """In a list separated by spaces, a file's name runs to its extension, and a label in words is one."""
    end = next((n for n, word in enumerate(words, 1) if re.search(r"\.[A-Za-z]\w{1,3}$", word)), 1)
    if end >= len(words) or words[0] == "#":
        return [" ".join(words)]
    rest = words[end:]
    split = [rest.pop()] if len(rest) > 1 and (split_named(rest[-1]) or rest[-1] == "split") else []
    label = rest if all(re.fullmatch(r"[-+.\de]*\d", word) for word in rest) else [" ".join(rest)]
    return [" ".join(words[:end]), *label, *split]


def json_records(path: Path, text: str) -> dict[int, dict[str, Any]]:
    """Read one object from each line, or all from one list."""
    records: dict[int, Any] = {}
    is_list = text.lstrip().startswith("[")
    for line, part in enumerate([text] if is_list else text.split("\n"), 1):
        try:
            found = json.loads(part) if part.strip() else {}
        except ValueError as error:
            where = path if is_list else f"{path}, line {line}"
            raise InputError(f"{where}: this is not JSON ({error}). {_JSON_FORM}") from error
        records |= dict(enumerate(found, 1)) if is_list else {line: found}
    for line in (line for line, each in records.items() if not isinstance(each, dict)):
        raise InputError(f"{path}, line {line}: this is no object. {_JSON_FORM}")
    return records


def json_rows(path: Path, text: str) -> list[Row]:
    """The first row is the header."""
    records = json_records(path, text)
    header = list(dict.fromkeys(name for each in records.values() for name in each))
    check_size(path, MAX_TABLE_BYTES, _CELL_BYTES * len(header) * len(records))
    rows = [Row(line, [_text(each.get(name)) for name in header]) for line, each in records.items() if each]
    return [Row(0, header), *rows]


def parquet_rows(path: Path, reads_list: Callable[[str], bool]) -> tuple[list[Row], dict[str, list[str]]]:
    """Read the rows, header first, and by column the names that Hugging Face stores for numbered labels."""
    parquet = import_extra("pyarrow.parquet", "hf")
    with unpacking(path, "Parquet"):
        sizes = parquet.read_metadata(path)
        schema = sizes.schema.to_arrow_schema()
        lists = [each.name for each in schema if _is_flat_list(each.type) and reads_list(each.name)]
        leaves = [n for n, leaf in enumerate(sizes.schema) if leaf.path.split(".list.")[0] in lists]
        parts = [sizes.row_group(group).column(n) for group in range(sizes.num_row_groups) for n in leaves]
        check_size(path, MAX_TABLE_BYTES, _CELL_BYTES * sum(each.num_values for each in parts))
    # One list may repeat a long string many times, so its strings stay packed until they are counted.
    packed = [sizes.schema.column(n).path for n in leaves]
    with unpacking(path, "Parquet"), parquet.ParquetFile(path, read_dictionary=packed) as file:
        stored = [sizes.row_group(group).total_byte_size for group in range(sizes.num_row_groups)]
        check_size(path, MAX_TABLE_BYTES, max(sum(stored), _CELL_BYTES * len(schema) * sizes.num_rows))
        # A repeated value is stored once, so only unpacking tells the size. No row outgrows its group.
        step = min(4096, MAX_TABLE_BYTES // max([1, *stored]))
        flat, batches, size = [each.name for each in schema if not each.type.num_fields], [], 0
        for batch in file.iter_batches(step, columns=flat + lists):
            check_size(path, MAX_TABLE_BYTES, size := size + sum(map(_unpacked_size, batch.columns)))
            batches.append(batch)
        records = enumerate((each for batch in batches for each in batch.to_pylist()), 1)
        rows = [Row(line, [_text(each.get(name, {})) for name in schema.names]) for line, each in records]
        info = json.loads((sizes.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        kinds = {
            title: each.get("feature", each)
            for title, each in info.get("features", {}).items()
            if isinstance(each, dict)
        }
        names = {title: each["names"] for title, each in kinds.items() if "names" in each}
    return [Row(0, schema.names), *rows], names


def _is_flat_list(kind: Any) -> bool:
    return kind.num_fields == 1 and hasattr(kind, "value_type") and not kind.value_type.num_fields


def _unpacked_size(array: Any) -> int:
    array = array.flatten() if array.type.num_fields else array
    if not hasattr(array, "indices"):
        return array.nbytes
    sizes = [len(str(each)) for each in array.dictionary.to_pylist()]
    return sum(sizes[index] for index in array.indices.drop_null().to_pylist())


def sheet_rows(path: Path) -> list[Row]:
    """Read the one visible sheet of a workbook that holds more than a note."""
    import openpyxl

    sheets: dict[str, list[Row]] = {}
    size = 0
    with unpacking(path, ".xlsx"), warnings.catch_warnings(action="ignore"):  # Of styles that it drops.
        check_zip_size(path, MAX_TABLE_BYTES)
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            for sheet in (each for each in book.worksheets if each.sheet_state == "visible"):
                sheet.reset_dimensions()  # Writers often state them wrongly.
                for line, values in enumerate(sheet.values, 1):
                    cells = [_text(each) for each in values]
                    check_size(
                        path, MAX_TABLE_BYTES, size := size + sum(_CELL_BYTES + len(each) for each in cells)
                    )
                    if any(cells):
                        sheets.setdefault(sheet.title, []).append(Row(line, cells))
    if len(full := [name for name, rows in sheets.items() if len(rows) > 3]) > 1:
        raise InputError(f"{path} has several sheets of rows: {some(full)}. Hide or delete all but one.")
    return max(sheets.values(), key=len, default=[])


def _text(value: Any) -> str:
    try:
        value = value.decode() if isinstance(value, bytes) else value
    except UnicodeError:
        return NESTED
    if isinstance(value, list) and not any(isinstance(each, (list, dict, bytes)) for each in value):
        return Listed.of(value)
    return "" if value is None else NESTED if isinstance(value, (list, dict)) else str(value).strip()
