"""inspect, report and export."""

import csv
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
from html import unescape

import numpy as np
import pytest
import torch
import torchvision
from harness import QUICK, differences, flags, summary
from torch import nn
from torch.utils.data import TensorDataset
from victim import Block
from zoo import ZOO, randomise

import infoprune
from infoprune.runfiles import RunFiles
from infoprune.selection import RULES
from infoprune.stages import exporting, run


def test_inspect_gives_the_arrays_figures(finished, cli, refused):
    view = json.loads(cli("inspect", finished, "--json", "--stage", 2).out)
    (stage,) = view["scores"]
    scores, greedy = (np.load(finished / "stage_02" / name) for name in ("scores.npy", "greedy.npy"))
    removed = summary(finished)["stages"][2]["removed"]
    for index, unit in enumerate(stage["units"]):
        if unit["name"] in removed[:2]:
            assert (unit["state"], unit["score"]) == ("removed earlier", None)
            continue
        assert unit["score"] == pytest.approx(scores[:, index].mean())
        assert unit["standard_error"] == pytest.approx(abs(scores[0, index] - scores[1, index]) / 2)
        assert unit["state"] == ("removed" if unit["name"] in removed else "kept")
        assert unit["greedy_loss"] == greedy[0 if unit["name"] == removed[2] else 1, index]
    first, *_, last = view["stages"]
    assert view["change"]["top1"] == pytest.approx(last["test_top1"] - first["test_top1"])
    assert len(list(csv.DictReader(io.StringIO(cli("inspect", finished, "--csv").out)))) == 18
    assert "Scored stages: 1, 2" in refused("inspect", finished, "--stage", 7)


def test_rounds_that_hold_every_image_claim_no_precision(trained, tmp_path, cli):
    out = run(out=tmp_path / "run", **trained | {"round_size": 5000, "rounds": 3, "stop_after": "score"})
    units = json.loads(cli("inspect", out, "--json").out)["scores"][0]["units"]
    assert len({unit["score"] for unit in units}) == 9
    assert [unit["standard_error"] for unit in units] == [None] * 9


def test_inspect_bare_scores(finished, tmp_path, cli, refused):
    assert "layer2.1" in cli("inspect", finished / "stage_01/scores.npy").out
    np.save(tmp_path / "scores.npy", [[1, np.nan], [3, np.nan], [np.nan, np.nan]])
    units = json.loads(cli("inspect", tmp_path / "scores.npy", "--json").out)["scores"][0]["units"]
    assert [(unit["score"], unit["standard_error"]) for unit in units] == [
        (2, pytest.approx(1)),
        (None, None),
    ]
    assert "holds no scores" in refused("inspect", finished / "stage_01/policy.npy")
    assert "neither" in refused("inspect", finished / "report.html")


def test_the_preview_is_what_the_rules_then_remove(trained, tmp_path, cli):
    out = run(out=tmp_path / "run", keep="layer1.0", stop_after="score", **trained)
    units = json.loads(cli("inspect", out, "--remove", 4, "--json").out)["scores"][0]["units"]
    for rule in RULES.keys() - {"random"}:
        copy = shutil.copytree(out, tmp_path / rule)
        cli("resume", copy, "--select", rule, "--remove", 4, "--stop-after", "select")
        assert [not unit[f"{rule}_removes"] for unit in units] == np.load(
            copy / "stage_01/policy.npy"
        ).tolist()


def test_the_report_is_self_contained_and_its_command_reproduces_the_run(finished, tmp_path, cli):
    page = (finished / "report.html").read_text()
    assert page.index("as fast") < page.index("<table") and page.count("<svg") == 3
    assert not re.search(r"""<script|<link|(src|href)=["'][^#]""", page)
    assert (page.count("<small>stage 1"), page.count("<small>stage 2"), page.count("<small>kept")) == (
        2,
        2,
        5,
    )
    _, *words = shlex.split(unescape(re.search("<pre>(.*)</pre>", page).group(1)))
    assert cli(*words, "--out", tmp_path / "again").code == 0
    assert differences(tmp_path / "again", finished) == []


def test_awkward_names_stay_text(digits, tmp_path, cli):
    model = nn.Sequential(nn.Conv2d(1, 16, 1))
    for name, layer in {
        "<b>": Block(),
        "=1+1": Block(),
        "$猫^$": Block(),
        "flat": nn.Flatten(),
        "head": nn.Linear(1024, 10),
    }.items():
        model.add_module(name, layer)
    arrays = dict(np.load(digits))
    np.savez(tmp_path / "<i>.npz", **arrays, classes=[f"<b>{digit}猫" for digit in range(10)])
    settings = QUICK | {"train_epochs": 3, "remove": 2, "lr": 30, "epochs": 0.2}  # So that classes lose.
    out = run(model, tmp_path / "<i>.npz", out=tmp_path / "run", **settings)
    page = (out / "report.html").read_text("utf-8")
    assert re.search(r"<td>&lt;b&gt;\d猫", page) and 'title="&lt;b&gt;"' in page
    assert "<i>" not in page and page.count("<b>") == 3  # The three headline figures.
    rows = csv.DictReader(io.StringIO(cli("inspect", out, "--csv").out))
    assert [row["name"] for row in rows] == ["<b>", "'=1+1", "$猫^$"]


CONSUMER = """
import json, sys
sys.modules["infoprune"] = None
import numpy, onnxruntime, torch
images, expected = numpy.load("images.npy"), numpy.load("logits.npy")
session = onnxruntime.InferenceSession("model.onnx")
extras = {"classes": "", "preprocessing": ""}
module = torch.export.load("model.pt2", extra_files=extras).module()
for size in (1, 5):
    batch = images[:size]
    for logits in session.run(None, {"images": batch})[0], module(torch.tensor(batch)).detach():
        numpy.testing.assert_allclose(logits, expected[:size], rtol=1e-3, atol=1e-4)
for metadata in session.get_modelmeta().custom_metadata_map, extras:
    assert json.loads(metadata["classes"]) == list("0123456")
    assert json.loads(metadata["preprocessing"])["size"] == [32, 32]
"""
SMALL = {
    "resnet": lambda: torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [2, 1, 1, 1], 7),
    "densenet": lambda: torchvision.models.DenseNet(4, (3, 2), 8, num_classes=7),
    "convnext": ZOO["hf-convnext"][0],
    "vit": lambda: torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=7),
}


@pytest.mark.parametrize("name", SMALL)
def test_exports_run_without_infoprune(name, tmp_path):
    model, images = randomise(SMALL[name]()), torch.randn(28, 3, 32, 32)
    data = TensorDataset(images, torch.arange(28) % 7)
    out = run(
        model,
        data,
        out=tmp_path / "run",
        remove=3,
        select="random",
        **QUICK | {"train_epochs": 0, "epochs": 0},
    )
    for form in exporting.FORMATS:
        exporting.export(RunFiles(out), None, model, form, tmp_path / f"model.{form}")
    assert len(list(tmp_path.glob("model.*"))) == 2
    np.save(tmp_path / "images.npy", images)
    np.save(tmp_path / "logits.npy", infoprune.load(out, model=model)(images).detach())
    consumer = subprocess.run([sys.executable, "-c", CONSUMER], cwd=tmp_path, capture_output=True, text=True)
    assert consumer.returncode == 0, consumer.stderr


def test_the_export_command_keeps_only_a_file_that_matches(finished, tmp_path, cli, refused, monkeypatch):
    path = tmp_path / "model.pt2"
    assert "× as fast" in cli("export", finished, *flags(format="pt2", to=path)).out
    before, honest = path.read_bytes(), exporting.FORMATS["pt2"]
    skewed = honest._replace(open=lambda content: lambda images: 1.01 * honest.open(content)(images))
    monkeypatch.setitem(exporting.FORMATS, "pt2", skewed)
    result = cli("export", finished, "--stage", 1, "--to", path)
    assert result.code == 1 and "was not kept" in result.err and path.read_bytes() == before
    assert "not overwritten" in refused("export", finished, "--format", "onnx", "--to", finished / "run.json")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert 'pip install ".[onnx]"' in refused("export", finished, "--to", tmp_path / "model.onnx")
