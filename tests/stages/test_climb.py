"""The climb through ever faster stages, and taking a finished run further."""

import math
import shutil
import sys
from itertools import count, pairwise
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from harness import VICTIM, differences, flags, snapshot, summary
from torch import nn

import infoprune
from infoprune.backends.clock import Clock
from infoprune.backends.timing import Timing
from infoprune.runs.reader import RunFiles
from infoprune.runs.records import Manifest, Result
from infoprune.stages import run
from infoprune.stages.pacing.budget import Budget
from infoprune.stages.steps import climb
from infoprune.stages.steps.recover import Recovery
from infoprune.stages.steps.target import Target
from infoprune.stages.store.folder import RunFolder
from infoprune.stages.store.stage import History
from infoprune.stages.workers.group import Workers

pytestmark = pytest.mark.filterwarnings("ignore:The validation images", "ignore:.*ccuracy")


def wide(num_classes=10):
    blocks = [TwoLayers(96) for _ in range(2)]
    ending = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, num_classes)
    return nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), *blocks, *ending)


class TwoLayers(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Conv2d(16, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, 16, 3, padding=1))

    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize("busy_from", [2, 3])
def test_other_work_that_begins_in_a_training_changes_no_cut_and_no_speed_up(
    trained, tmp_path, counted_clock, monkeypatch, cli, busy_from
):
    settings = trained | {"model": f"{__file__}:wide", "weights": None, "train_epochs": 0, "epochs": 0.3}
    settings |= {"shrink": "width", "speedup": 2.2}
    quiet = RunFiles(run(out=tmp_path / "quiet", **settings)).results()
    counted, retrain = Clock.time_served, Recovery.retrain

    def busy(*arguments):
        reference, *others = counted(*arguments).ms
        ms = [1.3 * reference, *(2 * each for each in others)]
        return Timing(ms, (ms[0] / ms[-1],) * 2)

    def training(self, stage, *others):
        if stage.number == busy_from:
            monkeypatch.setattr(Clock, "time_served", busy)
        return retrain(self, stage, *others)

    monkeypatch.setattr(Recovery, "retrain", training)
    stages = RunFiles(run(out=tmp_path / "busy", **settings)).results()
    assert [each.macs for each in stages] == [each.macs for each in quiet] and len(stages) == 4
    assert [each.speedup for each in stages] == pytest.approx([each.speedup for each in quiet])
    assert [each.timing_noisy for each in stages] == [each.stage >= busy_from for each in stages]
    assert stages[3].speedup_interval == pytest.approx((0.65 * quiet[3].speedup, quiet[3].speedup))
    assert "Other work disturbed the timing" in cli("inspect", tmp_path / "busy").out


def test_other_work_that_creeps_in_is_named_in_the_verdict(
    trained, tmp_path, counted_clock, monkeypatch, cli
):
    counted, retrain, trainings = Clock.time_served, Recovery.retrain, []

    def ever_slower(*arguments):
        ms = [1.1 ** len(trainings) * each for each in counted(*arguments).ms]
        return Timing(ms, (ms[0] / ms[-1],) * 2)

    monkeypatch.setattr(Clock, "time_served", ever_slower)
    monkeypatch.setattr(Recovery, "retrain", lambda *given: trainings.append(1) or retrain(*given))
    settings = trained | {"model": f"{__file__}:wide", "weights": None, "train_epochs": 0, "epochs": 0.3}
    stages = RunFiles(run(out=tmp_path / "run", shrink="width", speedup=2.2, **settings)).results()
    assert not any(each.timing_noisy for each in stages)
    assert "Other work disturbed the timing" in cli("inspect", tmp_path / "run").out


def test_each_stage_builds_on_the_last_up_to_the_target(trained, tmp_path, counted_clock, monkeypatch):
    heads, retrain = [], Recovery.retrain

    def watching(self, stage, model, *others):
        heads.append(model[-1].weight.detach().clone())
        return retrain(self, stage, model, *others)

    monkeypatch.setattr(Recovery, "retrain", watching)
    settings = trained | {"model": f"{__file__}:wide", "weights": None, "train_epochs": 0, "epochs": 1.5}
    files = RunFiles(run(out=tmp_path / "run", shrink="width", speedup=2.2, **settings))
    stages = files.results()
    assert len(stages) == 4 and files.result_stage() == 3 and 2.2 <= stages[3].speedup < 2.45
    for (before, after), head in zip(pairwise(stages), heads, strict=True):
        assert 1.15 < after.speedup / before.speedup < 1.5
        assert files.plan(after.stage)[:-1] == files.plan(before.stage)
        saved = safetensors.torch.load(files.read(before.stage, "model.safetensors"))
        assert torch.equal(head, saved["5.weight"])
    assert [each.epochs for each in stages[1:]] == pytest.approx([0.25, 0.25, 1])
    for stage in stages:
        assert files.arrays(stage.stage, "evidence.npz")["val_quality"].mean() == pytest.approx(stage.val)


@pytest.mark.parametrize(
    ("losses", "works", "picked"),
    [
        # The nearest miss is trained and still misses, so the pick gets the rest.
        ([0.2, 0.5, 1.3, 9, 1.2, 0.3], "cut-0 cut-1 cut-2 cut-3 train-3 train-2", 6),
        # It holds after its training, and the climb goes on from those weights.
        ([0.2, 2, 0.5, 9, 0.4], "cut-0 cut-1 train-2 cut-3 train-3", 5),
        ([0.2, 9, 0.1], "cut-0 cut-1 train-1", 3),
        ([2, 0.4, 9, 0.2], "cut-0 train-1 cut-2 train-2", 4),
        ([9, 8], "cut-0 train-1", 0),
    ],
)
def test_under_a_limit_it_ends_where_quality_falls_and_the_pick_gets_the_rest(
    monkeypatch, losses, works, picked
):
    """On made-up stages, which reach their aims and lose what the test says."""
    manifests, done, goal = [], [], climb.Goal(max_drop=1)

    def finish(speedup, epochs, chosen):
        sizes = {"removed": [], "macs": round(1e6 / speedup), "params": 1, "latency_ms": 1, "held": True}
        result = Result(stage=len(manifests), speedup=speedup, epochs=epochs, **sizes)
        manifests.append(Manifest(result=result, chosen=chosen))

    def curve(_=None):
        return climb.Curve(stage.history().results, [0, *losses][: len(manifests)], [0] * len(manifests))

    monkeypatch.setattr(climb, "curve_of", curve)
    monkeypatch.setattr(climb.Goal, "of", lambda _: goal)
    stage = SimpleNamespace(number=1, history=lambda: History(manifests, 0), manifest=Manifest)
    stage.workers, stage.folder = Workers(torch.device("cpu")), SimpleNamespace(run=list)
    decide = climb.Climb(Target("speedup", math.inf, None, [], False, 1), Budget(10), False)
    finish(1, 0, None)
    while step := decide(stage):
        done.append(f"{step.work}-{step.base.stage}")
        epochs = step.budget.for_stage(stage, step.share, step.later).epochs
        assert step.work == "train" or step.aim == pytest.approx(1.3 * step.base.speedup)
        finish(step.aim or step.base.speedup, epochs, [] if step.work == "cut" else None)
    assert (" ".join(done), climb.pick(curve(), goal)) == (works, picked)
    assert sum(each.epochs for each in stage.history().results) == pytest.approx(10)


def test_a_target_that_the_limit_forbids_is_given_up_with_the_best_named(
    trained, tmp_path, counted_clock, cli
):
    settings = trained | {"out": tmp_path / "run", "speedup": 6, "max_drop": 3, "epochs": 0, "select": "rank"}
    said, found = cli("run", *flags(**settings)).err, summary(tmp_path / "run")
    best = found["stages"][found["result_stage"]]
    assert f"out of reach. The best so far is stage {best['stage']}, at {best['speedup']:.2f}×" in said
    assert best["speedup"] < found["stages"][-1]["speedup"]
    assert found["stages"][-1]["val_top1"] < found["stages"][0]["val_top1"] - 3
    assert sum(map(torch.numel, infoprune.load(tmp_path / "run").parameters())) == best["params"]


@pytest.fixture
def climbed(trained, tmp_path, counted_clock):
    settings = trained | {"model": VICTIM, "weights": None, "train_epochs": 2, "rounds": 1}
    return run(out=tmp_path / "run", speedup=1.1, select="rank", **settings)


def weights_of(folder):
    return {path: found for path, found in snapshot(folder).items() if path.suffix == ".safetensors"}


def test_a_finished_run_goes_further_and_loses_nothing(climbed, cli, refused):
    before = snapshot(climbed)
    assert "the deepest cut is" in refused("resume", climbed, "--speedup", 500)
    assert "--seed was 0, now 1" in refused("resume", climbed, "--speedup", 2, "--seed", 1)
    assert snapshot(climbed) == before
    kept, files = weights_of(climbed), RunFiles(climbed)
    assert cli("resume", climbed, "--speedup", 2).code == 0
    _, first, *later = files.results()
    assert first.speedup < 1.5 and later[-1].speedup >= 2 and files.result_stage() == later[-1].stage
    assert set(first.removed) < set(later[0].removed) and weights_of(climbed).items() > kept.items()
    assert sum(each.epochs for each in later) == pytest.approx(first.epochs)
    assert "already finished" in cli("resume", climbed, "--speedup", 2).err

    assert cli("resume", climbed, "--max-drop", 100, "--epochs", 0).code == 0
    assert files.run().config["speedup"] is None and len(files.results()[-1].removed) == 5
    assert cli("resume", climbed, "--speedup", 1.2).code == 0  # With no epochs, there is only a pick to make.
    assert files.run().config["max_drop"] is None and "already finished" in cli("resume", climbed).err


def test_going_further_is_exact_wherever_it_is_cut_off(climbed, tmp_path, cli, monkeypatch):
    unbroken = shutil.copytree(climbed, tmp_path / "unbroken")
    assert cli("resume", unbroken, "--speedup", 1.55).code == 0
    # After the new target is stored; after its stage is, but not yet the pick; and before the end is.
    for method, calls in ("write_units", 1), ("store_pick", 2), ("write_summary", 1):
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(RunFolder, method, exiting_at(calls, getattr(RunFolder, method)))
            cli("resume", climbed, "--speedup", 1.55)
    assert cli("resume", climbed).code == 0 and differences(climbed, unbroken) == []
    assert summary(climbed)["result_stage"] == summary(unbroken)["result_stage"] == 2


def exiting_at(call, method):
    calls = count(1)
    return lambda *given: sys.exit() if next(calls) == call else method(*given)
