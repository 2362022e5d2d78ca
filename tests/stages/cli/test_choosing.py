"""Choosing afterwards, and on another machine."""

import json

import numpy as np
import pytest
import torch
from curves import write_curve
from harness import snapshot, summary
from PIL import Image

import infoprune
from infoprune.runs import machine, reader
from infoprune.runs.reader import RunFiles
from infoprune.stages.cli import time


@pytest.fixture
def curve(finished, tmp_path):
    """Stage 1 holds, and stage 2 loses 3 points."""
    return write_curve(finished, tmp_path / "run", [2, 3.1], [0, 3], max_drop=1).path


def test_export_picks_and_says_how_that_stage_stands(curve, tmp_path, cli, refused):
    before, to = snapshot(curve), tmp_path / "model.pt2"
    result = cli("export", curve, "--speedup", 3, "--to", to)
    assert (
        result.out.startswith("Picked stage 2. Verdict: fails.") and "past the limit of 1 point" in result.out
    )
    images = torch.randn(3, 1, 8, 8)
    torch.testing.assert_close(
        torch.export.load(to).module()(images), infoprune.load(curve, 2)(images), atol=1e-3, rtol=0
    )
    for flags, message in {
        "--speedup 4": "The fastest is stage 2, at 3.10×. To go further: infoprune resume",
        "--speedup 3 --max-drop 1": "The fastest within it is stage 1, at 2.00×",
        "--speedup 3 --stage 1": "Give --stage, or else",
        "--max-drop -1": "--max-drop",
        "--speedup nan": "--speedup",
    }.items():
        assert message in refused("export", curve, *flags.split(), "--to", tmp_path / "none.pt2")
    assert snapshot(curve) == before and not (tmp_path / "none.pt2").exists()


def test_predict_and_evaluate_pick_alike_and_keep_their_output_clean(curve, digits, tmp_path, cli):
    Image.fromarray(np.load(digits)["x_test"][0]).save(tmp_path / "new.png")
    picked, first, second = (
        cli("predict", curve, tmp_path / "new.png", "--json", *flags)
        for flags in (["--max-drop", 5], [], ["--stage", 2])
    )
    assert json.loads(picked.out) == json.loads(second.out) != json.loads(first.out)
    assert "Picked stage 2. Verdict: holds." in picked.err
    found = json.loads(cli("evaluate", curve, "--speedup", 3, "--data", digits, "--json").out)
    start = json.loads(cli("evaluate", curve, "--stage", 0, "--data", digits, "--json").out)
    assert found["stage"] == 2 and found["change"] == pytest.approx(found["top1"] - start["top1"])
    low, high = found["interval"]
    assert low < found["change"] < high and found["accuracy"] == ("fails" if high < -1 else "unproven")


def test_each_machine_keeps_its_own_timings_and_pick(
    curve, tmp_path, cli, monkeypatch, counted_clock, refused
):
    def on(name):
        for module in (time, reader):
            monkeypatch.setattr(module, "this_machine", lambda: name)

    own, stages = (curve / "summary.json").read_bytes(), RunFiles(curve).results()
    on("<Pi>")
    found = json.loads(cli("time", curve, "--max-drop", 5, "--json").out)
    macs = [sum(RunFiles(curve).layers(each.stage).values()) / 1e6 + 0.4 for each in stages]
    assert [each["speedup"] for each in found["stages"]] == pytest.approx([macs[0] / each for each in macs])
    assert found["result_stage"] == RunFiles(curve).result_stage() == 2
    on("Xeon")
    assert RunFiles(curve).result_stage() == 1
    shown = cli("time", curve, "--speedup", 2).out
    assert "falls short of --speedup 2" in shown and "On <Pi>" in shown and "On Xeon" in shown
    assert sorted(each.name for each in (curve / "timings").iterdir()) == ["pi.json", "xeon.json"]
    assert "No stage is 2× as fast" in refused("export", curve, "--speedup", 2, "--to", tmp_path / "m.pt2")
    assert (curve / "summary.json").read_bytes() == own and "&lt;Pi&gt;" in (
        curve / "report.html"
    ).read_text()


def test_time_needs_no_data_and_names_this_machine(finished, tmp_path, cli, monkeypatch):
    moved = write_curve(finished, tmp_path / "run", [2, 3], [0, 3], max_drop=1, data="/gone/digits.npz").path
    monkeypatch.setattr(time, "_SECONDS", 0.1)
    result = cli("time", moved, "--latency-batch", 2)
    assert result.code == 0 and f"at a batch of 2, on {machine.this_machine()}" in result.out
    (timings,) = RunFiles(moved).timings()
    assert all(0 < each.latency_ms < 1e4 for each in timings.stages) and summary(moved)["result_stage"] == 1
