"""Pixels of more than 8 bits, in files, arrays and Datasets."""

from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
import torch
import toys
from harness import QUICK
from PIL import Image

from infoprune.errors import InputError
from infoprune.runs.reader import RunFiles
from infoprune.runs.records import Preprocessing
from infoprune.stages import run
from infoprune.stages.data.config import DataConfig
from infoprune.stages.data.feed import open_feeds
from infoprune.stages.data.reading import read_data
from infoprune.stages.serving.new_samples import images_in
from infoprune.stages.setup.samples import prepared

CPU = torch.device("cpu")
PLAIN = Preprocessing((8, 8), (0.0,) * 3, (1.0,) * 3)
SHARES = np.random.default_rng(0).random((6, 8, 8, 3))
LABELS = np.arange(6) // 3
ENCODERS = {"png": imagecodecs.png_encode, "tif": imagecodecs.tiff_encode}


def stored(form, values, folder):
    """The settings and objects for `read_data`."""
    if form == "npz":
        np.savez(folder / "d.npz", x=values, y=LABELS)
        return {"data": str(folder / "d.npz")}, {}
    if form not in ENCODERS:
        return {}, {
            "data": [*zip(map(Image.fromarray if form == "pillow" else np.copy, values), LABELS, strict=True)]
        }
    for number, (image, label) in enumerate(zip(values, LABELS, strict=True)):
        (folder / f"photos/{label}").mkdir(parents=True, exist_ok=True)
        (folder / f"photos/{label}/{number}.{form}").write_bytes(ENCODERS[form](np.ascontiguousarray(image)))
    return {"data": str(folder / "photos")}, {}


def seen(settings, objects, cache, split="train", **more):
    data = read_data(DataConfig(**settings, **more), objects)
    feed = open_feeds(data.splits, PLAIN, cache, CPU, 0)[split]
    return feed.batch(np.arange(len(feed)))[0].permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize(
    ("form", "dtype", "white", "colour"),
    [
        *((form, np.uint16, 4095, colour) for form in ("png", "tif", "npz", "numpy") for colour in (0, 1)),
        *((form, np.uint16, 65535, colour) for form in ("png", "tif") for colour in (0, 1)),
        *((form, np.int32, 2**20, 0) for form in ("tif", "npz", "pillow")),
        *((form, np.float32, white, 0) for form in ("tif", "npz", "pillow") for white in (1, 16, 255, 1023)),
    ],
)
def test_no_level_is_lost_and_an_unclear_scale_is_asked_for(tmp_path, form, dtype, white, colour):
    values = ((SHARES if colour else SHARES[..., 0]) * white).astype(dtype)
    source, is_plain = stored(form, values, tmp_path), white in (1, 255, 65535)
    if not is_plain:
        with pytest.raises(InputError, match="--white"):
            seen(*source, tmp_path)
    found = seen(*source, tmp_path, white=None if is_plain else white)
    np.testing.assert_allclose(found if colour else found[..., 0], values / white, atol=1e-6)


@pytest.mark.parametrize(("white", "stray"), [(1, 1.2), (1, -0.1), (255, 255.4), (255, -20)])
def test_overshoot_does_not_change_the_scale(tmp_path, white, stray):
    values = SHARES * white
    values[0, 0, 0, 0] = stray
    np.testing.assert_allclose(seen(*stored("npz", values, tmp_path), tmp_path), values / white, atol=1e-6)


@pytest.mark.parametrize("values", [SHARES * 2 - 1, SHARES**8 - 0.11])
def test_centred_floats_are_ready_for_the_model(tmp_path, values):
    settings, _ = stored("npz", values, tmp_path)
    assert read_data(DataConfig(**settings), {}).any_samples.normalised


def test_splits_share_one_scale(tmp_path):
    def test_split(train, test):
        np.savez(tmp_path / "d.npz", x_train=train, y_train=LABELS, x_test=test, y_test=LABELS)
        return seen({"data": str(tmp_path / "d.npz")}, {}, tmp_path, "test")

    bytes_ = (SHARES * 255).astype(np.uint8)
    np.testing.assert_allclose(test_split(bytes_, SHARES), SHARES, atol=1e-6)
    np.testing.assert_allclose(test_split(SHARES * 65535, SHARES * 4000), SHARES * 4000 / 65535, atol=1e-6)
    with pytest.raises(InputError, match="scaled differently"):
        test_split(SHARES, SHARES * 255)
    with pytest.raises(InputError, match="in one form"):
        test_split(bytes_, SHARES * 4 - 2)


def test_new_images_get_the_runs_scale(tmp_path):
    settings, _ = stored("png", (SHARES * 4095).astype(np.uint16), tmp_path)
    config = DataConfig(**settings, white=4095, data_dir=str(tmp_path))
    taken = prepared(config, read_data(config, {}), PLAIN, 0, CPU).feeds["val"].preprocessing

    def new(level, taken):
        Image.fromarray(np.full((8, 8), level, np.uint16)).save(tmp_path / "new.png")
        return next(images_in(str(tmp_path / "new.png"), taken, None)).read().mean().item()

    assert new(200, taken) == pytest.approx(200 / 4095)
    with pytest.raises(InputError, match=r"new\.png.*white is 4095"):
        new(40_000, taken)
    with pytest.raises(InputError, match=r"new\.png.*not clear"):
        new(3000, replace(taken, white=None))


def test_a_run_records_its_scale_for_predict_and_evaluate(tmp_path, cli):
    pixels, labels = toys.stripes(60)
    np.savez(tmp_path / "d.npz", x=pixels.astype(np.uint16) * 16, y=labels)
    source, settings = f"{toys.__file__}:Net", QUICK | {"white": 4095, "stop_after": "score"}
    out = run(source, tmp_path / "d.npz", out=tmp_path / "run", **settings)
    assert RunFiles(out).run().preprocessing.white == 4095
    Image.fromarray(pixels[0, 0].astype(np.uint16) * 16).save(tmp_path / "new.png")
    own = "--stage", 0, "--architecture", source
    assert cli("predict", out, tmp_path / "new.png", *own).code == 0
    assert cli("evaluate", out, "--data", tmp_path / "d.npz", *own).code == 0
