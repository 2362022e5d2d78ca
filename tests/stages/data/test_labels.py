"""Labels that are no classes, and classes that are not the model's."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from encoders import samples, save_encoder, write_csv
from harness import fill

from infoprune.errors import InputError
from infoprune.stages.data.classes import check_no_strays, matched_to_model
from infoprune.stages.data.config import DataConfig
from infoprune.stages.data.formats import Source, listed, npz
from infoprune.stages.data.formats.datasets import read_dataset
from infoprune.stages.data.labels import Wanted
from infoprune.stages.data.reading import read_data

FORMS = ["texts", "images", "npz", "dataset", "signals"]


def read(form, labels, folder, task="auto", **settings):
    pixels, objects = np.zeros((len(labels), 8, 8, 3), np.uint8), {}
    if form == "texts":
        write_csv(folder / "a.csv", [(f"text {n}", label) for n, label in enumerate(labels)])
    elif form == "images":
        fill(folder, ["photos"], len(labels))
        write_csv(
            folder / "a.csv", [(f"{n}.png", label) for n, label in enumerate(labels)], ("image", "label")
        )
    elif form == "npz":
        np.savez(folder / "a.npz", x=pixels, y=labels)
    else:
        objects["data"] = [*zip(pixels if form == "dataset" else pixels[:, 0, 0], labels, strict=True)]
    config = DataConfig(data=str(folder / ("a.npz" if form == "npz" else "a.csv")), **settings)
    return read_data(config, objects, task=task, texts=form == "texts")


def names_of(data):
    return sorted(data.classes[label] for label in data.splits["train"].labels)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("classes", "mark"),
    [
        ("abc", "-"),
        ("abc", "-1"),
        ("abc", "N/A"),
        ("abc", "?"),
        ((0, 1, 2), -1),
        ((0, 1), -100),
        ((0, 1), np.nan),
    ],
)
def test_a_mark_for_no_label_is_left_out_and_counted(tmp_path, form, classes, mark):
    with pytest.warns(UserWarning, match=r"2 samples have no label .*(line 2|item 0)"):
        data = read(form, [mark, *classes, mark, *classes], tmp_path)
    assert data.classes == [*map(str, classes)] and names_of(data) == sorted(2 * data.classes)
    if form != "images":
        assert 0 not in data.splits["train"].rows


@pytest.mark.parametrize("mark", ["-", "unknown", "None"])
def test_a_word_among_numbers_leaves_them_numbers(tmp_path, mark):
    with pytest.warns(UserWarning, match="2 samples have no label"):
        assert read("texts", [10, mark, 2, mark], tmp_path).classes == ["2", "10"]


@pytest.mark.parametrize("form", ["texts", "npz"])
@pytest.mark.filterwarnings("error")
def test_classes_that_look_like_marks(tmp_path, form):
    for classes in (["+", "-"], [-1, 1], ["NA", "none", "unknown"]):
        assert read(form, classes * 2, tmp_path).classes == [*map(str, classes)]
    assert names_of(read(form, ["a", "?"], tmp_path, classes=("a", "?"))) == ["?", "a"]
    with pytest.raises(InputError, match=r"(line 4|item 2): .*--classes=-1,0,1 or --classes 0,1"):
        read(form, [1, 0, -1], tmp_path)
    assert names_of(read(form, [1, 0, -1], tmp_path, classes=("-1", "0", "1"))) == ["-1", "0", "1"]
    with pytest.warns(UserWarning, match="have no label"):
        assert names_of(read(form, [1, 0, -1], tmp_path, classes=("0", "1"))) == ["0", "1"]


@pytest.mark.parametrize("form", ["texts", "images"])
@pytest.mark.parametrize(
    "labels",
    [
        ["joy", "fear", "joy,fear"],
        ["joy", "joy; awe"],
        ["a|b", "b|c"],
        [3, 0, "3,0"],
        ["['joy']", "['fear']"],
        ["[0, 1]", "[1, 0]"],
        ["haze", "road", "farm", "haze road", "road farm"],
        [0.5, 1, 2],
        ["3,5", "4,25"],
        ["12.5%", "3.25%", "12.5%"],
        range(100, 130),
    ],
)
def test_lists_and_amounts_are_no_classes(tmp_path, form, labels):
    with pytest.raises(InputError, match=r"--task multilabel.*--task regress"):
        read(form, labels, tmp_path, "classify")


@pytest.mark.parametrize("form", ["npz", "dataset", "signals"])
@pytest.mark.parametrize("labels", [[0.5, 1, 2], range(100, 130)])
def test_amounts_in_arrays_are_no_classes(tmp_path, form, labels):
    with pytest.raises(InputError, match="--task regress"):
        read(form, labels, tmp_path, "classify")


def test_names_that_only_look_like_lists(tmp_path):
    names = ["Lyon, France", "Paris, France", "[noise]", "apple", "apple juice", "juice", "v1.2"]
    assert read("texts", names, tmp_path).classes == names


def test_numbers_take_the_names_that_the_file_gives(tmp_path):
    names, columns = ["tools", "fruit", "rain"], {"text": [*"abcd"], "label": [2, 0, -1, 1]}
    about = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=about), tmp_path / "a.parquet")
    rows = zip(*columns.values(), ["rain", "tools", "", "fruit"], strict=True)
    for path in (tmp_path / "a.parquet", write_csv(tmp_path / "a.csv", rows, [*columns, "label_text"])):
        with pytest.warns(UserWarning, match="have no label"):
            data = read_data(DataConfig(data=str(path)), {}, texts=True)
        assert data.classes == names
        assert matched_to_model(data, 3, ["Fruit", "Rain", "Tools"]).splits["train"].labels.tolist() == [
            1,
            2,
            0,
        ]


@pytest.mark.parametrize("own", [["Hund", "Katze"], ["cat", "hound"]])
def test_other_names_are_not_paired_by_guess(tmp_path, own):
    with pytest.raises(InputError, match=r"order of the model's \(cat, dog\), as --classes"):
        matched_to_model(read("npz", own, tmp_path), 2, ["cat", "dog"])


def test_a_trained_head_is_not_dropped_for_strays(tmp_path):
    for labels, head in (
        ([*"abc" * 5, "other"], [*"CAB"]),
        ([*"abc" * 5, "other"], ["LABEL_0", "LABEL_1", "LABEL_2"]),
        ([0, 1, 2] * 5 + [255], [*"abc"]),
        ([*"abc", "unknown"], [*"abc"]),
    ):
        with pytest.raises(InputError, match=r"every class but '(other|255|unknown)' \(1 sample\)"):
            check_no_strays(read("npz", labels, tmp_path), head)
    for labels in ([*"abcd"] * 5, [*"xyz" * 5, "other"]):
        check_no_strays(read("npz", labels, tmp_path), [*"abc"])
    check_no_strays(read("npz", [*"abc" * 5, "d"], tmp_path, classes=tuple("abcd")), [*"abc"])


def test_raw_targets_stay_as_they_are(tmp_path):
    raw, boxes, pixels = Wanted("raw"), np.arange(12.5, 24).reshape(3, 4), torch.zeros(3, 3, 8, 8)
    np.savez(tmp_path / "a.npz", x=pixels, y=boxes)
    write_csv(tmp_path / "a.csv", [("a", "0.5"), ("b", "x,y"), ("c", "-")])
    facts = [{"boxes": each} for each in boxes.tolist()]
    for data, expected in (
        (npz.read(Source(tmp_path / "a.npz", "train", None, None, raw)), boxes),
        (listed.read_texts(Source(tmp_path / "a.csv", "train", None, None, raw)), ["0.5", "x,y", "-"]),
        (read_dataset([*zip(pixels, facts, strict=True)], "train", None, raw), facts),
        (read_dataset([*zip(pixels[:, 0, 0], boxes, strict=True)], "train", None, raw), boxes),
    ):
        assert data.classes == [] and np.array_equal([*data.splits["train"].targets], expected)


def test_a_run_keeps_a_hubs_head_from_a_stray_label(tmp_path, refused):
    model = save_encoder(tmp_path / "hub", head="classifier")
    table = write_csv(tmp_path / "a.csv", [*samples(30), ("my odd pin", "other")])
    assert "every class but 'other'" in refused(
        "run", "--model", model, "--data", table, "--out", tmp_path / "run"
    )
