"""Runs that mix moves, from the flags to the files that come out."""

import json
import math
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from harness import QUICK, flags, summary, write_stripes
from torch import nn
from toys import macs_of

import infoprune
from infoprune.stages import run
from infoprune.stages.steps import recover


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    write_stripes(root / "train", 96, (28, 28))
    write_stripes(root / "test", 30, (28, 28), seed=1)
    return root


@pytest.fixture(scope="module")
def mixed(photos, tmp_path_factory):
    """So deep a cut needs smaller images too."""
    settings = QUICK | {"train_epochs": 6, "epochs": 6, "image_size": 24, "stages": 2, "keep": "layer?.0"}
    return run(
        "resnet20",
        photos,
        out=tmp_path_factory.mktemp("mixed") / "run",
        shrink="all",
        cut_macs=0.88,
        **settings,
    )


def test_the_result_is_what_the_run_reports(mixed, cli):
    start, first, last = summary(mixed)["stages"]
    model, plan = infoprune.load(mixed), read(mixed / "stage_02/plan.json")
    size = [each for cut in plan if cut["move"] == "size" for each in cut["changes"].values()][-1]
    assert macs_of(model, torch.zeros(1, 3, *size)) == last["macs"] and last["params"] == sum(
        map(torch.numel, model.parameters())
    )
    assert (
        0.88 <= 1 - last["macs"] / start["macs"] < 0.885 and 0.44 <= 1 - first["macs"] / start["macs"] < 0.46
    )
    assert plan[: len(earlier := read(mixed / "stage_01/plan.json"))] == earlier
    assert not [name for cut in plan for name in cut["changes"] if name[:5] == "layer" and name[7] == "0"]
    measured = json.loads(cli("evaluate", mixed, "--json").out)
    assert (measured["top1"], measured["macs"]) == (last["test_top1"], last["macs"])
    assert model(torch.zeros(2, 3, 24, 24)).shape == (2, 3)  # It is called like the starting model.


def test_prices_and_channel_scores_explain_the_plan(mixed, cli):
    before, after = (read(mixed / f"stage_0{stage}/plan.json") for stage in (1, 2))
    plan = {cut["move"]: cut["changes"] for cut in after[len(before) :]}
    shown = json.loads(cli("inspect", mixed, "--stage", 2, "--json").out)["prices"][0]
    chosen = {(each["move"], each["name"]) for each in shown["options"] if each["chosen"]}
    assert chosen == {(move, name) for move, changes in plan.items() for name in changes}
    scores = np.load(mixed / "stage_02/channels.npz")
    assert plan["width"] and shown["channels"] == {name: each.tolist() for name, each in scores.items()}
    for name, kept in plan["width"].items():
        assert scores[name][kept].min() > np.delete(scores[name], kept).max()
    for text in (cli("inspect", mixed).out, (mixed / "report.html").read_text()):
        assert "per 1% saved" in text and "narrowed" in text and next(iter(plan["width"])) in text


@pytest.mark.sweep
def test_an_export_takes_the_smaller_images_and_says_so(mixed, tmp_path, cli):
    for form in ("onnx", "pt2"):
        assert "It takes images of" in cli("export", mixed, "--to", tmp_path / f"model.{form}").out
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    size = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])["size"]
    assert session.get_inputs()[0].shape[2:] == size and max(size) < 24
    images = torch.randn(2, 3, *size)
    np.testing.assert_allclose(
        session.run(None, {"images": images.numpy()})[0], infoprune.load(mixed)(images).detach(), atol=1e-4
    )


def test_another_run_goes_on_from_it(mixed, photos, tmp_path, refused):
    source, settings = shutil.copytree(mixed, tmp_path / "source"), QUICK | {"train_epochs": 0, "epochs": 0}
    assert "was shrunk to" in refused("run", *flags(model=source, data=photos, image_size=24))
    out = run(source, photos, out=tmp_path / "run", shrink=["width", "rank"], cut_params=0.3, **settings)
    shutil.rmtree(source)
    start, last = summary(out)["stages"]
    assert start["test_top1"] == summary(mixed)["stages"][-1]["test_top1"]
    assert sum(map(torch.numel, infoprune.load(out).parameters())) == last["params"] <= 0.7 * start["params"]


@pytest.mark.parametrize("moves", ["width", "rank", "size", "all"])
def test_each_move_lands_just_past_a_speedup(trained, tmp_path, counted_clock, moves):
    out = run(out=tmp_path / "run", shrink=moves, speedup=1.5, stages=1, **trained | {"epochs": 0})
    (_, last), plan = summary(out)["stages"], read(out / "stage_01/plan.json")
    assert moves == "all" or [cut["move"] for cut in plan] == [moves]
    assert 1.5 <= last["speedup"] <= (1.65 if moves != "size" else math.inf)


def test_what_is_out_of_reach_is_refused_before_any_work(trained, tmp_path, refused, counted_clock):
    def refusal(**settings):
        return refused("run", *flags(out=tmp_path / "run", **trained | settings))

    # Half the side of 8 pixels leaves a quarter of 2.517M MACs.
    assert "the deepest cut is 2.83× as fast" in refusal(shrink="size", speedup=3)
    assert "most that can go is 74.9% of the MACs" in refusal(shrink="size", cut_macs=0.8)
    assert "finds nothing to cut" in refusal(shrink="size", cut_params=0.1)
    assert "beside what --keep protects" in refusal(shrink="all", keep="*")
    assert "matches no unit or layer" in refusal(shrink="all", keep="layer9")
    assert "--remove deals in whole units" in refusal(shrink="width", remove=2)
    assert "Did you mean width" in refusal(shrink="widht")
    assert not (tmp_path / "run").exists()


def plain(num_classes=10):
    layers = [
        nn.Conv2d(1, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
    ]
    return nn.Sequential(*layers, nn.Linear(128, num_classes))


def test_a_model_without_units_is_cut_by_the_other_moves(digits, tmp_path, cli, refused):
    words = flags(model=f"{__file__}:plain", data=digits, out=tmp_path / "run", **QUICK)
    assert "--shrink all" in refused("run", *words)
    assert cli("run", *words, "--shrink", "all").code == 0
    start, last = summary(tmp_path / "run")["stages"]
    assert last["macs"] <= start["macs"] / 2 and cli("inspect", tmp_path / "run", "--csv").code == 0
    listed = cli("units", "--model", f"{__file__}:plain", "--image-size", 8).out
    assert "24 16 8 of 32" in listed and "all: the head reads these channels" in listed


@pytest.mark.parametrize(
    ("cut", "given", "boost", "share"),
    [(0.4, None, 1, 0.216), (0.4, None, 2, 0.432), (0.68, None, 2, 1), (0.4, 0.01, 1, 1)],
)
def test_a_lighter_cut_of_photos_gets_a_lower_rate_unless_steps_are_few(
    photos, tmp_path, monkeypatch, cut, given, boost, share
):
    monkeypatch.setattr(recover, "_AMPLE_STEPS", boost**2)  # The run takes one step.
    settings = QUICK | {"image_size": 64, "train_epochs": 0, "rounds": 1, "round_size": 12, "lr": given}
    out = run("resnet20", photos, out=tmp_path / "run", shrink="width", cut_macs=cut, warmup=0, **settings)
    start, end = summary(out)["stages"]
    depth = math.log(start["macs"] / end["macs"], 3)
    rate = np.genfromtxt(out / "stage_01/train_log.csv", delimiter=",", names=True, ndmin=1)["lr"][0]
    assert rate == pytest.approx(0.01 * (boost * depth**2 if share < 1 else 1), 1e-4)
    assert rate == pytest.approx(0.01 * share, 0.3)


@pytest.mark.parametrize(
    ("ample", "given", "rate"),
    [(0.5, None, 0.01), (1.44, None, 0.012), (800, None, 0.015), (800, 0.01, 0.01)],
)
def test_few_steps_on_small_images_get_a_higher_rate(photos, tmp_path, monkeypatch, ample, given, rate):
    monkeypatch.setattr(recover, "_AMPLE_STEPS", ample)  # The run takes one step.
    settings = QUICK | {"image_size": 32, "train_epochs": 0, "rounds": 1, "round_size": 12, "lr": given}
    out = run("resnet20", photos, out=tmp_path / "run", remove=1, warmup=0, **settings)
    log = np.genfromtxt(out / "stage_01/train_log.csv", delimiter=",", names=True, ndmin=1)
    assert log["lr"].tolist() == pytest.approx([rate])
