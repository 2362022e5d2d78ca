"""Whole runs in one process."""

import json

import numpy as np
import pytest
import torch
from harness import differences, flags, snapshot, summary

import infoprune
from infoprune.backends.clock import Clock
from infoprune.backends.timing import Timing
from infoprune.runs.reader import seal_of
from infoprune.stages import run
from infoprune.stages.training import loop as training


def test_the_run_folder(finished, digits):
    units, stages = json.loads((finished / "units.json").read_text()), summary(finished)["stages"]
    names = np.array([unit["name"] for unit in units])
    assert [len(stage["removed"]) for stage in stages] == [0, 2, 4]
    assert (summary(finished)["status"], summary(finished)["result_stage"]) == ("finished", 2)
    scores, losses, policy = (
        np.load(finished / "stage_02" / f"{name}.npy") for name in ("scores", "losses", "policy")
    )
    assert (scores.dtype, losses.dtype, policy.dtype) == (np.float64, np.float64, np.uint8)
    assert (scores.shape, losses.shape) == ((2, 9), (2, 7))
    assert set(names[np.isnan(scores).any(0)]) == set(stages[1]["removed"])
    assert set(names[policy == 0]) == set(stages[2]["removed"])
    assert not list(finished.rglob("progress"))

    data = np.load(digits)
    images = (torch.from_numpy(data["x_test"])[:, None] / 255 - 0.5) / 0.5
    for stage in stages:
        model = infoprune.load(finished, stage["stage"])
        assert not any(module.training for module in model.modules())
        assert len(infoprune.find_units(model, images)) == 9 - len(stage["removed"])
        assert sum(parameter.numel() for parameter in model.parameters()) == stage["params"]
        assert 100 * np.mean(model(images).argmax(1).numpy() == data["y_test"]) == pytest.approx(
            stage["test_top1"]
        )
        assert stage["test_top1"] > 70
    with pytest.raises(ValueError, match="no finished stage 3"):
        infoprune.load(finished, 3)


def test_evaluate_agrees_with_the_summary(finished, cli):
    result, last = json.loads(cli("evaluate", finished, "--json").out), summary(finished)["stages"][-1]
    assert (result["top1"], result["split"], result["samples"]) == (last["test_top1"], "test", 101)
    assert (result["macs"], result["params"]) == (last["macs"], last["params"])
    assert result["top1"] < result["top5"] <= 100


def test_a_stage_keeps_its_best_epoch_when_validation_is_honest(finished):
    for stage in summary(finished)["stages"]:
        log = np.genfromtxt(
            finished / f"stage_0{stage['stage']}" / "train_log.csv", delimiter=",", names=True
        )
        assert log["step"].tolist() == list(range(1, len(log) + 1))
        assert stage["val_top1"] == np.nanmax(log["val_top1"])


@pytest.mark.parametrize(
    ("settings", "key", "share"),
    [
        ({"select": "rank", "score": "fisher"}, "macs", 0.5),
        ({"select": "ckmeans", "score": "shannon", "cut_macs": 0.3, "stages": 2}, "macs", 0.3),
        ({"select": "random", "cut_params": 0.6}, "params", 0.6),
        ({"preset": "ped", "cut_params": 0.2}, "params", 0.2),
    ],
)
def test_cost_targets_are_met(trained, tmp_path, settings, key, share):
    stages = summary(run(out=tmp_path / "run", **trained | settings))["stages"]
    assert stages[-1][key] <= (1 - share) * stages[0][key] < stages[-2][key]
    assert sum(stage["epochs"] for stage in stages) == pytest.approx(trained["epochs"])


def test_keep_and_policy(trained, tmp_path):
    out = run(out=tmp_path / "kept", keep=["layer1", "*.0"], remove=4, **trained)
    assert np.load(out / "stage_01/policy.npy").tolist() == [1, 1, 1, 1, 0, 0, 1, 0, 0]
    np.save(tmp_path / "policy.npy", policy := [0, 1, 0, 1, 1, 1, 0, 1, 1])
    out = run(out=tmp_path / "given", policy=tmp_path / "policy.npy", stages=2, **trained)
    assert np.load(out / "stage_02/policy.npy").tolist() == policy


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--remove 10", "most that can go is 9 units"),
        # 11.5 convolutions of 147,456 MACs, out of 17 such, a stem of 9,216 and a head of 640.
        ("--cut-macs 0.9 --keep layer3", "most that can go is 6 units: 67.3% of the MACs"),
        ("--speedup 500", "the deepest cut is"),
        ("--keep *", "most that can go is 0 units"),
        ("--keep layer4", "matches no unit"),
        ("--policy {}/short.npy", "each of the model's 9 units"),
    ],
)
def test_impossible_targets_are_refused_before_any_work(trained, tmp_path, refused, words, message):
    np.save(tmp_path / "short.npy", [1, 0])
    assert message in refused("run", *flags(out=tmp_path / "run", **trained), *words.format(tmp_path).split())
    assert not (tmp_path / "run").exists()


def test_test_labels_decide_nothing(trained, tmp_path):
    arrays = dict(np.load(trained["data"]))
    np.savez(tmp_path / "other.npz", **arrays | {"y_test": arrays["y_test"][::-1]})
    settings = trained | {"remove": 2, "stages": 2, "max_drop": 90}
    first = run(out=tmp_path / "first", **settings)
    second = run(out=tmp_path / "second", **settings | {"data": tmp_path / "other.npz"})
    assert differences(first, second) == [
        *(
            f"stage_0{n}/{name}"
            for n in range(3)
            for name in ("evidence.npz", "predictions.npy", "quality.npy")
        ),
        "stages",
    ]


def test_flattering_validation_warns_and_keeps_final_weights(trained, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(training, "plain_state", lambda _model: pytest.fail("a best epoch was kept"))
    result = cli("run", *flags(out=tmp_path / "run", remove=1, max_drop=50, **trained | {"epochs": 2}))
    assert result.code == 0 and "flatters. --max-drop rests on it" in result.err


def test_accuracy_near_chance_warns(trained, tmp_path, cli):
    words = ["evaluate", *flags(model="resnet20", weights=trained["weights"], data=trained["data"])]
    assert "near chance" not in cli(*words).err
    message = cli(*words, "--classes", "1,2,3,4,5,6,7,8,9,0").err
    assert "near chance" in message and "class order" in message and "normalisation" in message


def test_a_speedup_rests_on_stored_timings_and_the_final_check(trained, tmp_path, monkeypatch):
    overheads = {"cut": 1, "final": 4}  # The final weights time worse than the cut did.

    def time(_clock, served, seconds):
        overhead = overheads["cut" if seconds else "final"]
        return Timing([overhead + len(infoprune.find_units(*each)) for each in served], (1, 1))

    monkeypatch.setattr(Clock, "time_served", time)
    settings = trained | {"out": tmp_path / "run", "speedup": 1.5, "select": "rank", "stages": 1}
    out = run(stop_after="select", **settings)
    manifest = json.loads((out / "stage_01/stage.json").read_text())
    assert manifest["timings"]["reach"] == pytest.approx(10 / 6) and 10 / 7 in manifest["timings"].values()

    del manifest["chosen"], manifest["checksum"]  # As if killed just before the policy counted.
    manifest["checksum"] = seal_of(manifest)
    (out / "stage_01/stage.json").write_text(json.dumps(manifest))
    overheads["cut"] = 0
    stages = summary(run(**settings))["stages"]
    assert [len(stage["removed"]) for stage in stages] == [0, 4, 5]
    assert stages[1]["speedup"] < 1.5 <= stages[2]["speedup"]


def test_pausing_lets_unused_settings_change(trained, tmp_path, cli, refused):
    out = tmp_path / "run"
    assert "Next is stage 1 selection" in cli("run", *flags(out=out, stop_after="score", **trained)).out
    assert not (out / "stage_01/policy.npy").exists()
    assert "--score was shannon, now fisher" in refused("resume", out, "--score", "fisher")
    assert cli("resume", out, "--remove", 2, "--select", "rank", "--stop-after", "select").code == 0
    assert "--remove was 2, now 3" in refused("resume", out, "--remove", 3)
    assert cli("resume", out, "--epochs", 1).code == 0
    unbroken = run(out=tmp_path / "unbroken", **trained | {"remove": 2, "select": "rank", "epochs": 1})
    assert differences(out, unbroken) == []


def test_changed_input_is_refused_and_loses_nothing(run_copy, digits, tmp_path, refused, trained):
    arrays, before = dict(np.load(digits)), snapshot(run_copy)
    arrays["x_train"][5, 2, 2] ^= 1
    np.savez(tmp_path / "changed.npz", **arrays)
    assert "the training data changed" in refused("resume", run_copy, "--data", tmp_path / "changed.npz")
    assert "the weights changed" in refused("resume", run_copy, "--weights", trained["weights"])
    assert "--seed was 0, now 1" in refused("resume", run_copy, "--seed", 1)
    assert "--mean was 0.5, now 0.4" in refused("resume", run_copy, "--mean", 0.4)
    assert "does not exist" in refused("resume", run_copy, "--data", tmp_path / "absent")
    assert snapshot(run_copy) == before


def test_running_a_finished_run_again_changes_nothing(run_copy, cli):
    before = snapshot(run_copy)
    assert "already finished" in cli("resume", run_copy).err
    assert snapshot(run_copy) == before


def test_foreign_folders_and_newer_formats_are_refused(run_copy, tmp_path, refused):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "thesis.tex").write_text("mine")
    assert "is no run folder" in refused("run", "--out", tmp_path / "mine")
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["thesis.tex"]
    record = json.loads((run_copy / "run.json").read_text())
    (run_copy / "run.json").write_text(json.dumps(record | {"format_version": 99}))
    for command in ("resume", "inspect", "evaluate", "report"):
        assert "format version 99" in refused(command, run_copy)


def test_divergence_names_the_step_and_saves_nothing_broken(trained, tmp_path, cli):
    words = flags(out=tmp_path / "run", remove=1, optimizer="sgd", lr=1e30, **trained)
    result = cli("run", *words, "--no-distill")
    assert result.code == 1 and "NaN or infinite at step" in result.err
    assert summary(tmp_path / "run")["status"] == "failed"
    assert not list((tmp_path / "run").glob("stage_01/**/training-*"))
    assert cli("resume", tmp_path / "run", "--lr", 0.01).code == 0
