"""Whole runs with `infoprune.Task` and the user's own batches."""

import json
import traceback
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from harness import differences, finish, free_port, start, summary, wait
from owned import QUICK, TASK, Series, collate, errors, loader, rmse, trained
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset
from torchvision.ops import nms
from toys import Signals
from yolo import tiny_yolo

import infoprune
from infoprune.runs.reader import RunFiles
from infoprune.stages import run

SCRIPT = ["owned:main"]
CUT = {"remove": 2, "epochs": 3, "checkpoint_steps": 5}


@pytest.fixture(scope="module")
def model():
    return trained()


@pytest.fixture
def pruned_with(model, tmp_path):
    def call(data=None, **settings):
        usual = {"val": loader(1000, 64), "task": TASK, "out": tmp_path / "run"}
        return run(model, data or loader(shuffle=True), **QUICK | usual | settings)

    return call


@torch.no_grad()
def measured(model, batches):
    return pytest.approx(float(rmse(model, batches)), rel=1e-5)


def test_every_move_and_int8_under_the_users_metric(pruned_with, model, cli):
    test = loader(2000, 128)
    folder = pruned_with(
        test=test, shrink="all", cut_macs=0.5, quantize="int8", epochs=4, max_drop=0.2, stages=1
    )
    first, *_, last = summary(folder)["stages"]
    assert (first["val_rmse"], first["test_rmse"]) == (
        measured(model, loader(1000, 64)),
        measured(model, test),
    )
    pruned = infoprune.load(folder, last["stage"], model=model)
    assert pruned(torch.ones(2, 9, 3), torch.ones(2, 9)).keys() == {"mean", "each"}
    session = onnxruntime.InferenceSession(folder / f"stage_{last['stage']:02d}" / "model.onnx")

    def served(values, attention_mask):
        arrays = {"values": values.numpy(), "attention_mask": attention_mask.numpy()}
        return {"mean": torch.from_numpy(session.run(["mean"], arrays)[0])}

    assert last["test_rmse"] == measured(served, test) and last["macs"] <= first["macs"] / 2
    parts = [-rmse(model, [batch]).item() for batch in test]
    wanted = parts - np.mean(parts) - first["test_rmse"]
    np.testing.assert_allclose(RunFiles(folder).array(0, "quality.npy"), wanted, atol=1e-5)
    verdict = summary(folder)["verdict"]
    assert verdict["accuracy"] == "holds" and "point" not in "".join(verdict["lines"])
    for command in (["predict", folder, "a text"], ["evaluate", folder]):
        assert "infoprune.load" in (result := cli(*command)).err and result.code == 2
    assert "rmse" in (folder / "report.html").read_text()


@pytest.mark.sweep
def test_a_limit_and_minutes_alone_make_a_climb(pruned_with):
    folder = pruned_with(shrink="all", max_drop=0.1, minutes=1.5, test=loader(2000, 64))
    found = summary(folder)
    start, picked = found["stages"][0], found["stages"][found["result_stage"]]
    assert len(found["stages"]) > 2 and picked["macs"] < start["macs"]
    assert picked["test_rmse"] < start["test_rmse"] + 0.15


@pytest.mark.parametrize("score", ["energy", "fisher", "shannon"])
def test_each_estimator_finds_the_idle_unit_with_no_labels_and_no_loss(model, tmp_path, score):
    idle = trained()
    idle.blocks[2].down.weight.data *= 1e-3
    idle.blocks[2].down.bias.data *= 1e-3
    settings = QUICK | {"remove": 1, "epochs": 1, "score": score, "task": replace(TASK, loss=None)}
    folder = run(idle, list(loader()), val=list(loader(1000, 32)), out=tmp_path / "run", **settings)
    assert summary(folder)["stages"][1]["removed"] == ["blocks.2"]


@pytest.mark.parametrize("kind", ["shuffled", "stream", pytest.param("served", marks=pytest.mark.sweep)])
def test_a_killed_run_resumes_bit_for_bit(tmp_path, kind):
    whole, broken = ([kind, json.dumps(CUT | {"out": str(tmp_path / name)})] for name in "ab")
    finish(whole, SCRIPT)
    assert wait(start(broken, SCRIPT, KILL_AT_LOSS="20"))[0] == -9
    assert "resuming at step 15" in finish(broken, SCRIPT)
    assert differences(tmp_path / "b", tmp_path / "a") == []


@pytest.mark.parametrize("parallel", ["ddp", pytest.param("fsdp", marks=pytest.mark.sweep)])
def test_two_workers_take_each_batch_once(tmp_path, parallel):
    """One worker that adds up two batches for each step sees the same, though each loader has half."""
    settings = CUT | {"optimizer": "sgd", "lr": 0.01}
    finish(["split", json.dumps(settings | {"out": str(tmp_path / "one"), "accumulate": 2})], SCRIPT)
    words = ["split", json.dumps(settings | {"out": str(tmp_path / "two"), "parallel": parallel})]
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    for code, output in map(
        wait, [start(words, SCRIPT, RANK=rank, LOCAL_RANK=rank, **group) for rank in "01"]
    ):
        assert code == 0, output
    one, two = (
        safetensors.torch.load_file(tmp_path / n / "stage_01/model.safetensors") for n in ("one", "two")
    )
    assert len(RunFiles(tmp_path / "two").log(1)) == 3 * 96 // 16
    torch.testing.assert_close(one, two, atol=1e-5, rtol=1e-4)


def broken(*_):
    raise KeyError("my own fault")


@pytest.mark.parametrize("part", ["metric", "loss", "inputs"])
def test_a_function_that_raises_is_reported_with_its_traceback(pruned_with, tmp_path, part):
    with pytest.raises(ValueError, match=f"The Task's {part} failed .*my own fault") as caught:
        pruned_with(task=replace(TASK, **{part: broken}), train_epochs=1)
    assert (
        "in broken" in "".join(traceback.format_exception(caught.value)) and not (tmp_path / "run").exists()
    )


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"task": replace(TASK, metric=lambda *_: float("nan"))}, "metric gives nan"),
        ({"task": replace(TASK, metric=lambda *_: {"a": 1})}, "must return one number"),
        ({"task": replace(TASK, loss=lambda *given: errors(*given).sum() * torch.nan)}, "loss is nan"),
        ({"task": replace(TASK, loss=errors)}, r"has the shape \[8\]"),
        ({"data": iter(loader())}, "can be walked again"),
        ({"val": [next(iter(loader(1000)))]}, "at least two batches"),
        ({"data": loader(1000, 64)}, "64 of the 64 val samples are copies"),
        ({"preset": "deploy"}, "max_drop in your metric's own units"),
        ({"task": "auto"}, "Say how this model is judged"),
    ],
)
def test_refused_before_any_work(pruned_with, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        pruned_with(**settings)
    assert not (tmp_path / "run").exists()


def test_another_metric_does_not_continue_a_run(pruned_with):
    pruned_with(stop_after="score")
    with pytest.raises(ValueError, match="Give the Task that it began with"):
        pruned_with(task=replace(TASK, metric=lambda *given: 2 * rmse(*given)))


def test_held_out_samples_are_not_trained_on(pruned_with, model):
    def seen(role, function):
        return lambda model, given: function(model, noted(role, given))

    def noted(role, given):
        for batch in [given] if role == "train" else given:
            labels[role] |= {round(each, 5) for each in batch["labels"].tolist()}
        return given

    labels = {"train": set(), "held": set()}
    task = replace(TASK, metric=seen("held", rmse), loss=seen("train", TASK.loss))
    data, test = (DataLoader(Series(first, 60), 8, collate_fn=collate) for first in (0, 49))
    run_json = RunFiles(pruned_with(data, val=None, test=test, task=task, remove=1, epochs=1)).run()
    assert (run_json.images, run_json.copies) == ({"train": 54, "val": 6, "test": 49}, {"test": 11})
    assert len(labels["train"]) == 54 and not labels["train"] & labels["held"] and run_json.val_flatters


def test_a_loader_with_a_random_state_of_its_own_is_named(pruned_with):
    class Own:
        rng, batches = np.random.default_rng(0), list(loader())

        def __iter__(self):
            return (self.batches[each] for each in self.rng.permutation(12))

    with pytest.warns(UserWarning, match="random state of its own"):
        pruned_with(Own(), stop_after="score")


@pytest.mark.filterwarnings("ignore:The model's accuracy")
@pytest.mark.parametrize("is_ragged", [False, True])
def test_a_classifiers_loader_needs_no_task(tmp_path, is_ragged):
    def ragged(samples):
        signals, labels = map(torch.stack, zip(*samples, strict=True))
        return signals[..., : 14 + int(labels.sum()) % 5], labels

    torch.manual_seed(0)
    model, data = Signals(nn.Conv1d).eval(), TensorDataset(torch.randn(90, 2, 20), torch.arange(90) % 3)
    options = {"batch_size": 1 + 7 * (not is_ragged), "collate_fn": ragged if is_ragged else None}
    train = DataLoader(data, sampler=SubsetRandomSampler(range(60)), **options | {"batch_size": 6})
    val = DataLoader(data, sampler=range(60, 90), **options)
    folder = run(model, train, val=val, remove=1, epochs=1, out=tmp_path / "run", **QUICK)
    right = torch.cat([model(signals).argmax(1) == labels for signals, labels in val])
    assert summary(folder)["stages"][0]["val_top1"] == pytest.approx(100 * right.double().mean().item())
    assert RunFiles(folder).run().images == {"train": 60, "val": 30}


class Picking(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = tiny_yolo(2)

    def forward(self, images):
        rows = torch.cat([each.flatten(2) for each in self.net(images)], 2).mT
        return [each[nms(each[:, :4].abs().cumsum(1), each[:, 4], 0.5)] for each in rows]


@pytest.mark.sweep
@pytest.mark.parametrize("picks", [False, True])
def test_a_net_with_three_heads_in_int8(tmp_path, picks):
    def spread(model, batches):
        return np.mean([float(each.std()) for batch in batches for each in model(batch)])

    torch.manual_seed(0)
    model = (Picking() if picks else tiny_yolo(2)).eval()
    data = list(torch.rand(12, 4, 3, 64, 64))
    settings = QUICK | {"shrink": "all", "cut_macs": 0.6, "quantize": "int8", "epochs": 1}
    folder = run(model, data[:8], val=data[8:], task=infoprune.Task(spread), out=tmp_path / "run", **settings)
    first, *_, last = summary(folder)["stages"]
    session = onnxruntime.InferenceSession(folder / f"stage_{last['stage']:02d}" / "model.onnx")
    assert last["macs"] <= 0.4 * first["macs"] and len(session.get_outputs()) == 3
    assert len(infoprune.load(folder, model=model)(data[0])) == (4 if picks else 3)
