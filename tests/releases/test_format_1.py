"""Run folders written in format 1 must keep opening. Neither they nor this model may change."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from harness import snapshot, summary
from sklearn.datasets import load_digits
from torch import nn

import infoprune

FIXTURES = Path(__file__).with_name("format_1")


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())

    def forward(self, x):
        return x + super().forward(x)


def architecture():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, 2, 1), Block(), Block(), Block(), nn.Flatten(), nn.Linear(256, 10)
    )


@pytest.fixture(params=["finished", "unfinished", "paused"])
def folder(request, tmp_path):
    return shutil.copytree(FIXTURES / request.param, tmp_path / request.param)


def test_it_loads_with_the_stated_accuracy(folder):
    digits = load_digits()
    held = np.concatenate([np.flatnonzero(digits.target == digit)[4::5] for digit in range(10)])
    images = torch.tensor((digits.images[held, None] * 255 / 16).round() / 255 * 2 - 1).float()
    for stage in summary(folder)["stages"]:
        predicted = infoprune.load(folder, stage["stage"], model=architecture())(images).argmax(1).numpy()
        assert 100 * np.mean(predicted == digits.target[held]) == pytest.approx(stage["test_top1"])


def test_it_can_be_inspected_and_reported(folder, cli):
    view = json.loads(cli("inspect", folder, "--json").out)
    assert (
        view["next"]
        == {"finished": None, "unfinished": "stage 2 retraining", "paused": "stage 1 selection"}[folder.name]
    )
    assert [len(stage["units"]) for stage in view["scores"]] == [3] * (1 if folder.name == "paused" else 2)
    assert cli("report", folder).code == 0


@pytest.mark.filterwarnings("ignore:The run goes on", "ignore:The validation images")
def test_it_resumes(folder, capsys):
    model = architecture()
    model.load_state_dict(safetensors.torch.load_file(folder / "stage_00/model.safetensors"))
    settings = json.loads((folder / "run.json").read_text())["config"]
    infoprune.stages.run(**settings | {"model": model, "out": folder})
    assert {"finished": "already finished", "unfinished": "resuming at step 8 of 20", "paused": "Continuing"}[
        folder.name
    ] in capsys.readouterr().err
    assert summary(folder)["status"] == "finished"
    assert [len(each["removed"]) for each in summary(folder)["stages"]] == [
        len(each["removed"]) for each in summary(FIXTURES / "finished")["stages"]
    ]
    test_it_loads_with_the_stated_accuracy(folder)


def test_a_hub_run_keeps_its_preprocessing_classes_and_units(tmp_path, cli):
    folder, photos = shutil.copytree(FIXTURES / "hub", tmp_path / "run"), tmp_path / "photos"
    unseen = shutil.ignore_patterns(*(f"{number}.png" for number in range(48, 96)))
    shutil.copytree(FIXTURES.with_name("data") / "photos", photos, ignore=unseen)
    before = json.loads((folder / "run.json").read_text())
    result = cli("resume", folder, "--data", photos, "--model", f"hf:{FIXTURES / 'hub_model'}")
    assert result.code == 0, result.err
    after = json.loads((folder / "run.json").read_text())
    assert after["preprocessing"].items() >= before["preprocessing"].items()
    assert after["classes"] == before["classes"]
    assert after["units"] == before["units"] and after["format_version"] == 3
    assert (
        json.loads(cli("evaluate", folder, "--json").out)["top1"] == summary(folder)["stages"][1]["test_top1"]
    )


def test_a_finished_run_that_lost_its_report_gets_only_that(tmp_path):
    folder, model = shutil.copytree(FIXTURES / "finished", tmp_path / "run"), architecture()
    model.load_state_dict(safetensors.torch.load_file(folder / "stage_00/model.safetensors"))
    (folder / "report.html").unlink()
    before = snapshot(folder)
    infoprune.stages.run(
        **json.loads((folder / "run.json").read_text())["config"] | {"model": model, "out": folder}
    )
    assert [path.name for path, found in snapshot(folder).items() if before.get(path) != found] == [
        "report.html"
    ]
