"""Folders and arrays that could be read in more than one way."""

import json
import sys
import unicodedata

import numpy as np
import pytest
import torch
import toys
from harness import QUICK, fill, flags, start, wait
from PIL import Image
from torch.utils.data import TensorDataset

from infoprune.runs.records import Preprocessing
from infoprune.stages.config.parsing import make_config
from infoprune.stages.data.classes import matched_to_model
from infoprune.stages.data.images import files
from infoprune.stages.data.reading import read_data

PIXELS = np.random.default_rng(0).integers(256, size=(12, 3, 8, 8), dtype=np.uint8)
LABELS = np.arange(12) % 3


def read(data, **settings):
    return read_data(make_config({"data": data, **settings}).dataset, {})


def npz(folder, **arrays):
    np.savez(folder / "d.npz", **arrays)
    return read(folder / "d.npz")


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Training Data", "TestImages"),
    ],
)
def test_split_folders_under_other_names(tmp_path, train, test):
    fill(tmp_path / train, "ab")
    fill(tmp_path / test, "b", 2)
    data = read(tmp_path)
    assert (data.classes, len(data.splits["train"]), data.splits["test"].labels.tolist()) == (
        ["a", "b"],
        8,
        [1, 1],
    )


def test_classes_that_sound_like_splits(tmp_path):
    assert read(fill(tmp_path, ["bullet_train", "test_tube"])).classes == ["bullet_train", "test_tube"]


def test_what_is_not_used_is_named(tmp_path):
    fill(fill(tmp_path / "photos/train", "ab").parent / "holdout", "ab")
    with pytest.warns(UserWarning, match="not used: holdout"):
        read(tmp_path / "photos")
    with pytest.warns(UserWarning, match="not used: x_eval, y_eval"):
        npz(tmp_path, x=PIXELS, y=LABELS, x_eval=PIXELS, y_eval=LABELS)


def test_nested_folders_show_both_readings(tmp_path):
    (fill(tmp_path, ["fruit/apple", "fruit/pear", "milk"]) / "fine.csv").write_text("")
    with pytest.warns(UserWarning, match=r"2 classes \(fruit, milk\).*3 \(apple, milk, pear\).*fine\.csv"):
        read(tmp_path)


def test_a_flat_validation_folder_asks_for_a_table(tmp_path):
    fill(fill(tmp_path / "train", "ab").parent, ["val"])
    with pytest.raises(ValueError, match="pass a table"):
        read(tmp_path)


def test_class_names_that_are_written_alike(tmp_path):
    fill(tmp_path / "train", ["A", "a", "café", "red fox"])
    fill(tmp_path / "val", ["a", unicodedata.normalize("NFD", "Café"), "Red_Fox "], 1)
    assert read(tmp_path).splits["val"].labels.tolist() == [1, 2, 3]
    fill(tmp_path / "train", ["red fox "])
    with pytest.warns(UserWarning, match="'red fox', 'red fox '"), pytest.raises(ValueError, match="Red_Fox"):
        read(tmp_path)


def test_an_empty_class_folder_that_the_model_lacks(tmp_path):
    data = read(fill(fill(tmp_path, "ac"), "b", 0))
    assert matched_to_model(data, 3, None).classes == ["a", "b", "c"]
    with pytest.warns(UserWarning, match="no images.*: b"):
        assert matched_to_model(data, 2, None).splits["train"].labels.tolist() == [0] * 4 + [1] * 4


@pytest.mark.parametrize(
    "names", [[100234, 990017, 2**40], [1, 2, 3], [2.0, 10.0, 11.0], [b"ant", b"bee", "é".encode()]]
)
def test_the_classes_are_the_labels_that_occur(tmp_path, names):
    data = npz(tmp_path, x=PIXELS, y=np.array(names)[LABELS])
    assert data.classes == [each.decode() if isinstance(each, bytes) else str(int(each)) for each in names]
    assert data.splits["train"].labels.tolist() == LABELS.tolist()


def test_numbers_count_in_a_models_order_where_that_fits(tmp_path):
    data = npz(tmp_path, x=PIXELS, y=LABELS * 2)
    assert matched_to_model(data, 5, None).splits["train"].labels.tolist() == (LABELS * 2).tolist()
    named = npz(tmp_path, x=PIXELS, y=LABELS + 1, classes=np.array([b"x", b"y", b"z"]))
    assert (named.classes, named.splits["train"].labels.tolist()) == (["x", "y", "z"], LABELS.tolist())
    folders = read(fill(tmp_path / "photos", map(str, range(11)), 1, "{}.bmp"))
    assert matched_to_model(folders, 11, list("abcdefghijk")).classes == [str(n) for n in range(11)]


def test_the_class_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a,b.names").write_text("y\nx\n")
    assert make_config({"classes": "~/a,b.names"}).dataset.classes == ("y", "x")
    (tmp_path / "a,b.names").write_text("\n")
    with pytest.raises(ValueError, match="at least two classes"):
        make_config({"classes": "~/a,b.names"})


@pytest.mark.parametrize("layout", ["photos", "photos/train"])
def test_evaluate_uses_every_image(tmp_path, cli, layout):
    fill(tmp_path / layout, "abc", 10)
    words = flags(model=f"{toys.__file__}:Net", data=tmp_path / "photos")
    assert json.loads(cli("evaluate", *words, "--json").out)["samples"] == 30


def test_avif(tmp_path):
    Image.new("RGB", (8, 8), (200, 0, 0)).save(tmp_path / "a.avif")
    assert files._decode(tmp_path / "a.avif", Preprocessing((8, 8), (0,) * 3, (1,) * 3))[0].min() > 190


@pytest.mark.parametrize("mode", ["RGBA", "P", "I;16"])
def test_a_large_image_is_shrunk_as_it_is_read(tmp_path, monkeypatch, mode):
    ramp = Image.linear_gradient("L").resize((300, 200))
    image = Image.fromarray(np.asarray(ramp, np.uint16) * 257) if mode == "I;16" else ramp.convert(mode)
    exif, wanted = Image.Exif(), Preprocessing((8, 8), (0,) * 3, (1,) * 3)
    exif[0x0112] = 6
    image.save(tmp_path / "a.png", exif=exif)
    whole = files._decode(tmp_path / "a.png", wanted)
    monkeypatch.setattr(files, "_LARGE_PIXELS", 1000)
    torch.testing.assert_close(files._decode(tmp_path / "a.png", wanted), whole, atol=3, rtol=0)


def test_running_out_of_memory_is_not_blamed_on_the_file(tmp_path, cli, monkeypatch):
    np.savez(tmp_path / "d.npz", x=PIXELS, y=LABELS)
    monkeypatch.setattr(np, "load", lambda *_, **__: np.empty(2**60, np.uint8))
    result = cli("run", "--data", tmp_path / "d.npz", "--out", tmp_path / "run")
    assert result.code == 1 and "error: Memory ran out" in result.err


@pytest.mark.sweep
def test_a_script_without_a_main_guard_under_spawn(tmp_path):
    (tmp_path / "script.py").write_text(
        "import multiprocessing, torchvision, infoprune\n"
        "multiprocessing.set_start_method('spawn', force=True)\n"
        f"data = torchvision.datasets.ImageFolder({str(fill(tmp_path / 'photos', 'ab'))!r})\n"
        f"infoprune.stages.run('resnet20', data, out={str(tmp_path / 'run')!r}, loader_workers=1, "
        f"**{QUICK})\n"
    )
    code, output = wait(start([tmp_path / "script.py"], [sys.executable]))
    assert code == 1 and '__name__ == "__main__"' in output.splitlines()[-1] and "is writing" not in output


def test_datasets_on_different_scales_or_with_vectors_for_labels(tmp_path):
    images, labels = toys.dataset(12).tensors
    with pytest.raises(ValueError, match="scaled differently"):
        toys.prune(toys.net(), tmp_path / "run", val=TensorDataset(images * 255, labels))
    with pytest.raises(ValueError, match="one class, not a vector"):
        toys.prune(toys.net(), tmp_path / "run", data=TensorDataset(images, torch.eye(3)[labels]))
