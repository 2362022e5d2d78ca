"""Another package's move, task, backend, estimator and data go through every command, in real processes."""

import json
import signal
import sys

import numpy as np
import pytest
import torch
from harness import PIPELINE, ROOT, differences, finish, flags, start, summary, wait
from PIL import Image

PLUGINS = {"PYTHONPATH": str(ROOT / "tests/support/plugins"), "PYTHONDONTWRITEBYTECODE": "1"}
# Several commands share one process, to save its imports.
IN_TURN = [
    sys.executable,
    "-c",
    "import json, sys; from infoprune.stages.cli import main; "
    "sys.exit(any(map(main, json.loads(sys.argv[1]))))",
]


def commands(*lines):
    return finish([json.dumps([list(map(str, each)) for each in lines])], IN_TURN, **PLUGINS)


def write_sketches(path):
    rng, rows = np.random.default_rng(0), []
    for number in range(160):
        pixels, side = rng.integers(0, 60, (8, 8)), ["left", "right"][number % 2]
        pixels[:, 4 * (number % 2) :][:, :4] += rng.integers(60, 190)
        rows.append(
            {"pixels": pixels.tolist(), "ink": pixels.mean() / 255, "side": side, "dots": [1] * (number % 3)}
        )
    path.write_text(json.dumps(rows))
    Image.fromarray(pixels.astype(np.uint8)).save(path.with_suffix(".png"))
    return path


def test_plan_run_kill_resume_report_and_use(tmp_path, cli):
    broken, unbroken, own = tmp_path / "broken", tmp_path / "unbroken", "outside:build"
    settings = flags(
        model=own,
        data=write_sketches(tmp_path / "a.sketches"),
        task="sketch",
        runtime="traced",
        score="spread",
    )
    settings += flags(train_epochs=20, epochs=3, rounds=2, round_size=32, batch_size=16, checkpoint_steps=4)
    settings += ["--shrink", "centre", "depth", "--keep", "shared", "--cut-macs", 0.4]
    planned = commands(["plan", *settings, "--out", broken], ["run", *settings, "--out", unbroken])
    assert "Timed in TorchScript" in planned and "the run would take about" in planned

    code, output = wait(start(["resume", broken], PIPELINE, KILL_AT_LOSS="194", **PLUGINS))
    assert code == -signal.SIGKILL and list(broken.glob("stage_01/progress/training-*")), output
    used = commands(
        ["resume", broken],
        ["evaluate", broken, "--architecture", own, "--json"],
        ["predict", broken, tmp_path / "a.png", "--architecture", own, "--json"],
        ["export", broken, "--architecture", own, "--to", tmp_path / "model.traced"],
        ["export", broken, "--architecture", own, "--to", tmp_path / "model.onnx"],
    )
    assert "resuming at step" in used and differences(broken, unbroken) == []

    first, last = summary(broken)["stages"]
    prices = json.loads((broken / "stage_01/prices.json").read_text())
    assert {(each["move"], each["name"]) for each in prices} >= {("centre", "deep.first"), ("depth", "deep")}
    assert last["macs"] <= 0.6 * first["macs"] and last["val_closeness"] > 85
    evaluated, (predicted,) = (json.loads(line) for line in used.splitlines() if line.startswith(("{", "[{")))
    assert evaluated["closeness"] == pytest.approx(last["val_closeness"]) and predicted["side"] == "right"
    assert set(torch.jit.load(tmp_path / "model.traced")(torch.zeros(2, 1, 8, 8))) == {"ink", "side"}

    page = (broken / "report.html").read_text()
    assert all(each in page for each in ("changed by centre", "closeness", "TorchScript", "± error"))
    assert "Closeness:" in cli("inspect", broken).out  # Here, that package is not installed.
