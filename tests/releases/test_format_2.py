"""Run folders written in format 2 must keep opening, with the outputs that their release gave."""

import json
import runpy
import shutil
from pathlib import Path

import encoders
import numpy as np
import onnxruntime
import pytest
import torch
from harness import snapshot, summary

import infoprune

FIXTURES, DATA = (Path(__file__).with_name(name) for name in ("format_2", "data"))
NET, OUTPUTS = f"{FIXTURES / 'net.py'}:build", json.loads((FIXTURES / "outputs.json").read_text())
IMAGES = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
build = runpy.run_path(str(FIXTURES / "net.py"))["build"]


@pytest.mark.parametrize("name", ["int8", "trimmed", "texts"])
@torch.no_grad()
def test_a_finished_run_gives_the_same_outputs(name):
    model = infoprune.load(FIXTURES / name, model=None if name == "texts" else build())
    output = model(**encoders.batch(4)) if name == "texts" else model(IMAGES)
    np.testing.assert_allclose(output, OUTPUTS[name], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["int8", "texts"])
def test_it_predicts_and_evaluates_as_it_did(name, cli):
    given, own = (
        (DATA / "photos/test/ant", ["--architecture", NET])
        if name == "int8"
        else (DATA / "topics/val.csv", [])
    )
    rows = json.loads(cli("predict", FIXTURES / name, given, *own, "--json").out)
    for row, (label, probability) in zip(rows, OUTPUTS[f"predict {name}"], strict=False):
        assert (row["label"], row["probability"]) == (label, pytest.approx(probability, abs=0.01))
    place = DATA / ("photos" if name == "int8" else "topics")
    found = json.loads(cli("evaluate", FIXTURES / name, "--data", place, *own, "--json").out)
    assert found["top1"] == pytest.approx(summary(FIXTURES / name)["stages"][-1]["test_top1"])
    assert found["int8"] == (name == "int8") and len(rows) >= len(OUTPUTS[f"predict {name}"])


@pytest.mark.parametrize("name", ["int8", "trimmed", "texts", "paused", "interrupted", "tagger"])
def test_it_is_shown_whole_and_left_unchanged(name, tmp_path, cli):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    before = snapshot(folder)
    view = json.loads(cli("inspect", folder, "--json").out)
    for shown, stored in zip(view["stages"], summary(folder)["stages"], strict=True):
        assert all(shown[key] == stored[key] for key in stored)
    assert len(view["prices"]) == len([*folder.glob("*/prices.json"), *folder.glob("*/greedy.npy")])
    assert snapshot(folder) == before and cli("report", folder).code == 0
    assert ("near their edges" in cli("inspect", folder).out) == (name == "trimmed")


def keeps(new, old):
    """A record may have gained fields, at any depth."""
    if isinstance(old, dict):
        return all(keeps(new[key], each) for key, each in old.items())
    return len(new) == len(old) and all(map(keeps, new, old)) if isinstance(old, list) else new == old


@pytest.mark.parametrize("name", ["paused", "interrupted", "tagger", "int8"])
def test_it_goes_on_with_its_own_preprocessing_units_and_cut(name, tmp_path, cli):
    folder, before = (
        shutil.copytree(FIXTURES / name, tmp_path / name),
        json.loads((FIXTURES / name / "run.json").read_text()),
    )
    model, place = (f"hf:{FIXTURES / 'tags'}", "topics") if name == "tagger" else (NET, "photos")
    result = cli("resume", folder, "--model", model, "--data", DATA / place)
    assert result.code == 0 and summary(folder)["status"] == "finished", result.err
    after = json.loads((folder / "run.json").read_text())
    assert after["units"] == before["units"] and keeps(after["preprocessing"], before["preprocessing"])
    assert ("resuming at step 4" in result.err, "already finished" in result.err) == (
        name == "interrupted",
        name == "int8",
    )
    for policy in (FIXTURES / name).glob("*/policy.npy"):
        assert (folder / policy.parent.name / policy.name).read_bytes() == policy.read_bytes()
    pruned = infoprune.load(folder, model=None if name == "tagger" else build())
    assert sum(each.numel() for each in pruned.parameters()) == summary(folder)["stages"][-1]["params"]


def test_its_int8_file_is_exported_with_metadata_that_is_json(tmp_path, cli):
    assert cli("export", FIXTURES / "int8", "--to", tmp_path / "a.onnx", "--architecture", NET).code == 0
    metadata = onnxruntime.InferenceSession(tmp_path / "a.onnx").get_modelmeta().custom_metadata_map
    assert {key: json.loads(value) for key, value in metadata.items()}["classes"] == ["ant", "bee", "cat"]
