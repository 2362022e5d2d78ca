"""What a run says before and after its work, and the models that every entry point takes."""

import json

import numpy as np
import pytest
import torch
import toys
from harness import QUICK, flags, summary, write_stripes

import infoprune
from infoprune.stages.data.images import files


def test_it_says_what_it_understood_before_any_training(trained, tmp_path, cli):
    words = flags(out=tmp_path / "run", stop_after="score", **trained | {"train_epochs": 0.1})
    said = cli("run", *words, "--classes", "1,2,3,4,5,6,7,8,9,0").err.partition("Stage 0: fine-tuning")[0]
    facts = [
        "360 train, 40 val, 101 test",
        "10 (1, 2, 3",
        "1×8×8",
        str(trained["weights"]),
        "validation top-1",
    ]
    assert [fact for fact in (*facts, "near chance", "probably seen") if fact not in said] == []


@pytest.mark.parametrize("cached_bytes", [files.CACHED_BYTES, 0], ids=["cached", "streamed"])
def test_copies_are_counted_and_left_out(tmp_path, cli, monkeypatch, cached_bytes):
    monkeypatch.setattr(files, "CACHED_BYTES", cached_bytes)
    write_stripes(tmp_path / "photos/train", 12, (12, 12))
    write_stripes(tmp_path / "photos/val", 6, (12, 12), seed=1)
    write_stripes(write_stripes(tmp_path / "photos/test", 9, (12, 12), seed=2), 4, (12, 12))
    settings = QUICK | {"model": f"{toys.__file__}:Net", "data": tmp_path / "photos", "stop_after": "score"}
    said = cli("run", *flags(out=tmp_path / "run", **settings)).err
    run = json.loads((tmp_path / "run/run.json").read_text())
    assert "Copies:  4 test" in said and (run["copies"], run["images"]["test"]) == ({"test": 4}, 5)
    assert (
        json.loads(cli("evaluate", tmp_path / "run", "--model", settings["model"], "--json").out)["samples"]
        == 5
    )


def test_validation_far_above_test_is_doubted(trained, tmp_path, cli):
    arrays = dict(np.load(trained["data"]))
    arrays |= {"x_val": arrays["x_train"][:100] ^ 1, "y_val": arrays["y_train"][:100]}
    arrays["y_test"][::2] = 0
    np.savez(tmp_path / "d.npz", **arrays)
    words = flags(out=tmp_path / "run", stop_after="score", **trained | {"data": tmp_path / "d.npz"})
    assert "probably seen the validation images" in cli("run", *words).err


def test_frozen_parameters_are_said_once_and_retrained(tmp_path, capsys):
    model = toys.net()
    model.stem.requires_grad_(False)
    out = toys.prune(model, tmp_path / "run", train_epochs=0, remove=2, stages=2)
    assert capsys.readouterr().err.count("Frozen parameters") == 1
    assert not torch.equal(infoprune.load(out, model=model).stem.weight, model.stem.weight)


def test_a_collapse_is_said_everywhere(trained, finished, tmp_path, cli):
    with pytest.warns(UserWarning, match="collapsed.*--lr 5"):
        out = infoprune.stages.run(out=tmp_path / "run", remove=2, lr=5, **trained)
    for folder, collapsed in ((out, True), (finished, False)):
        texts = cli("inspect", folder).out, (folder / "report.html").read_text()
        assert ["Do not ship" in text for text in texts] == [collapsed] * 2


@pytest.mark.parametrize(("factory", "channels"), [("wrapped", 3), ("compiled", 3), ("four_channels", 4)])
def test_every_entry_point_takes_what_run_takes(tmp_path, cli, factory, channels):
    np.savez(tmp_path / "d.npz", **dict(zip("xy", toys.stripes(60, channels=channels), strict=True)))
    source, out = f"{toys.__file__}:{factory}", tmp_path / "run"
    infoprune.stages.run(source, tmp_path / "d.npz", out=out, remove=1, **QUICK)
    units = json.loads(cli("units", "--model", source, "--image-size", 12, "--json").out)["units"]
    assert units == json.loads((out / "units.json").read_text()) and units[0]["name"] == "blocks.0"
    assert infoprune.load(out, model=getattr(toys, factory)())(torch.zeros(2, channels, 12, 12)).shape == (
        2,
        3,
    )
    measured = json.loads(cli("evaluate", out, "--architecture", source, "--json").out)
    assert measured["top1"] == summary(out)["stages"][1]["val_top1"]
    assert cli("export", out, "--architecture", source, "--to", tmp_path / "model.pt2").code == 0


def test_ready_floats_are_normalised_once(tmp_path, cli):
    pixels, labels = toys.stripes(150)
    mean, std = (np.array(each)[:, None, None] for each in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    for name, x in (("pixels", pixels), ("ready", (pixels / 255 - mean) / std)):
        np.savez(tmp_path / f"{name}.npz", x=x, y=labels)
    source, settings = f"{toys.__file__}:Net", QUICK | {"train_epochs": 8, "remove": 1}

    def top1(out, *words):
        return json.loads(cli("evaluate", out, "--architecture", source, "--json", *words).out)["top1"]

    out = infoprune.stages.run(source, tmp_path / "pixels.npz", out=tmp_path / "a", **settings)
    assert top1(out, "--data", tmp_path / "ready.npz") == top1(out, "--data", tmp_path / "pixels.npz") > 60
    out = infoprune.stages.run(
        source, tmp_path / "ready.npz", out=tmp_path / "b", mean=-9, std=0.3, **settings
    )
    assert top1(out) == summary(out)["stages"][1]["val_top1"]


def test_classes_under_other_names_are_paired_as_the_user_says(tmp_path, cli, refused):
    source, photos = f"{toys.__file__}:Net", write_stripes(tmp_path / "english", 90)
    settings = QUICK | {"train_epochs": 8, "stop_after": "score"}
    out = infoprune.stages.run(source, photos, out=tmp_path / "run", **settings)
    write_stripes(tmp_path / "french", 30, names=("fourmi", "abeille", "chat"))
    words = ["evaluate", out, "--stage", 0, "--architecture", source, "--data", tmp_path / "french"]
    assert "order of the model's (ant, bee, cat), as --classes" in refused(*words)
    assert json.loads(cli(*words, "--classes", "fourmi,abeille,chat", "--json").out)["top1"] > 60
