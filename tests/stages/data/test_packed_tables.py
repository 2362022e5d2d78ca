"""Workbooks and Parquet files."""

import zipfile

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from harness import fill

from infoprune.errors import InputError
from infoprune.runs.records import Preprocessing
from infoprune.stages.data.config import DataConfig
from infoprune.stages.data.reading import read_data
from infoprune.stages.serving.new_samples import images_in


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def texts_of(path):
    data = read_data(DataConfig(data=str(path)), {}, texts=True)
    split = data.splits["train"]
    return [
        (*text, data.classes[label]) for text, label in zip(split.samples.texts, split.labels, strict=True)
    ]


def test_a_workbook_of_texts(tmp_path):
    rows = [("my card", "cards"), ("two\nlines, é", "money"), ("007", "cards"), ("why", "money")]
    sheet = [["Tickets"], [], ["Text", "Label"], *rows]
    assert texts_of(workbook(tmp_path / "a.xlsx", cover=[["See the next"]], hidden=rows, data=sheet)) == rows
    with pytest.raises(InputError, match="several sheets of rows: train, test"):
        texts_of(workbook(tmp_path / "a.xlsx", train=sheet, test=sheet))
    with pytest.raises(InputError, match="line 8: this sample has no label"):
        texts_of(workbook(tmp_path / "a.xlsx", data=[*sheet, ["how"]]))
    (tmp_path / "a.xlsx").write_text("text,label\n")
    with pytest.raises(InputError, match=r"no readable \.xlsx"):
        texts_of(tmp_path / "a.xlsx")


def test_a_workbook_of_images_for_a_run_and_for_predict(tmp_path):
    fill(tmp_path, ["photos"], 4, "{:03d}.png")
    path = workbook(tmp_path / "train.xlsx", data=[["id", "label"], [3, 10], [1, 2], [0, 10], [2, 2]])
    data = read_data(DataConfig(data=str(tmp_path)), {})
    assert data.classes == ["2", "10"]
    assert [each.stem for each in data.any_samples.paths] == ["001", "002", "000", "003"]
    samples = list(images_in(str(path), Preprocessing((8, 8), (0,), (1,)), None))
    assert [(each.name, each.read().shape) for each in samples] == [(name, (1, 1, 8, 8)) for name in "3102"]


def test_binary_parquet_columns_are_text(tmp_path):
    columns = {"text": [b"my card", "é".encode()], "label": [b"a", b"b"], "scan": [b"\xff", b"\xfe"]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert texts_of(tmp_path / "a.parquet") == [("my card", "a"), ("é", "b")]
    pyarrow.parquet.write_table(pyarrow.table({"text": columns["scan"]}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"line 1: .* not UTF-8"):
        texts_of(tmp_path / "a.parquet")


@pytest.mark.parametrize("store_schema", [True, False])
def test_parquet_is_limited_as_unpacked(tmp_path, store_schema):
    texts = pyarrow.DictionaryArray.from_arrays(np.zeros(30_000, np.int32), ["a" * 500_000])
    pyarrow.parquet.write_table(
        pyarrow.table({"text": texts}), tmp_path / "a.parquet", store_schema=store_schema
    )
    with pytest.raises(InputError, match="limit of 256 MiB"):
        texts_of(tmp_path / "a.parquet")


def test_a_workbook_is_limited_as_unpacked(tmp_path):
    """Its one shared string fills 300 cells."""
    plain = workbook(tmp_path / "plain.xlsx", data=[["long"] * 30] * 10)
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(tmp_path / "a.xlsx", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b">long<", b">" + b"a" * 10**6 + b"<"), 8, 1)
    with pytest.raises(InputError, match="limit of 256 MiB"):
        texts_of(tmp_path / "a.xlsx")
