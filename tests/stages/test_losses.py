"""The saved losses decide: a reader works out each cut from a stage's files alone."""

import itertools
import json

import numpy as np
import pytest
from harness import differences, summary, write_digits

import infoprune
from infoprune.stages import run


def saved(stage):
    prices, plan = (json.loads((stage / name).read_text()) for name in ("prices.json", "plan.json"))
    return np.load(stage / "losses.npy"), dict(np.load(stage / "costs.npz")), prices, plan


def test_a_count_of_units_is_those_that_lose_least_for_what_they_save(finished):
    for number in (1, 2):
        losses, _, prices, plan = saved(finished / f"stage_0{number}")
        order = np.argsort(losses.mean(0) / [each["saved"] for each in prices])
        assert [prices[row]["name"] for row in order[:2]] == list(plan[-1]["changes"])
        assert [each["loss"] for each in prices] == pytest.approx(losses.mean(0))


def test_a_share_of_macs_is_met_by_the_set_that_loses_least(trained, tmp_path):
    losses, costs, prices, plan = saved(
        run(out=tmp_path / "run", cut_macs=0.3, stop_after="select", **trained) / "stage_01"
    )
    sets = (list(each) for size in range(10) for each in itertools.combinations(range(9), size))
    enough = [each for each in sets if 1 - sum(prices[row]["share"] for row in each) <= costs["budget"][0]]
    best = min(enough, key=lambda each: losses.mean(0)[each].sum())
    assert {prices[row]["name"] for row in best} == set(plan[0]["changes"]) and costs["budget"][
        0
    ] == pytest.approx(0.7)


def test_a_timed_mix_follows_from_the_files_and_from_nothing_else(trained, tmp_path, counted_clock):
    out = run(out=tmp_path / "run", shrink="all", speedup=2.5, stages=1, stop_after="select", **trained)
    losses, costs, prices, plan = saved(out / "stage_01")
    chosen = infoprune.choose_cut(losses, costs)
    assert sorted(chosen) == [row for row, each in enumerate(prices) if each["chosen"]] and len(plan) > 1
    assert {(prices[row]["move"], prices[row]["name"]) for row in chosen} == {
        (cut["move"], name) for cut in plan for name in cut["changes"]
    }
    losses[:, chosen[0]] = 1e3
    assert chosen[0] not in infoprune.choose_cut(losses, costs)


def test_the_runtime_changes_the_clock_and_nothing_else(trained, tmp_path):
    settings = trained | {
        "cut_macs": 0.2,
        "epochs": None,
        "data": write_digits(tmp_path / "few.npz", 60),
    }
    first, second = (run(out=tmp_path / each, runtime=each, **settings) for each in ("torch", "onnx"))
    assert differences(first, second) == [] and summary(first)["stages"][1]["epochs"] == 20
