import csv
import io
import json
import shutil

import numpy as np
import pytest
from harness import summary

from infoprune.search.rules import RULES
from infoprune.stages import run


def test_inspect_gives_the_arrays_figures(finished, cli, refused):
    view = json.loads(cli("inspect", finished, "--json", "--stage", 2).out)
    (stage,) = view["scores"]
    scores, losses = (np.load(finished / "stage_02" / name) for name in ("scores.npy", "losses.npy"))
    options = view["prices"][0]["options"]
    rounds = {option["name"]: column for option, column in zip(options, losses.T, strict=True)}
    assert [each["standard_error"] for each in options] == pytest.approx(abs(losses[0] - losses[1]) / 2)
    removed = summary(finished)["stages"][2]["removed"]
    for index, unit in enumerate(stage["units"]):
        if unit["name"] in removed[:2]:
            assert (unit["state"], unit["score"]) == ("removed earlier", None)
            continue
        assert unit["score"] == pytest.approx(scores[:, index].mean())
        assert unit["standard_error"] == pytest.approx(abs(scores[0, index] - scores[1, index]) / 2)
        assert unit["state"] == ("removed" if unit["name"] in removed else "kept")
        assert unit["greedy_loss"] == rounds[unit["name"]].mean()
    shown = cli("inspect", finished / "stage_02/losses.npy").out
    assert shown.startswith("Stage 2's losses") and shown == cli("inspect", finished, "--stage", 2).out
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
