"""FSDP and AdaScale, with real processes on 127.0.0.1."""

import csv
import shutil

import pytest
import safetensors.torch
import torch
from encoders import save_encoder, write_topics
from harness import (
    QUICK,
    ROOT,
    VICTIM,
    differences,
    finish,
    flags,
    flip_bit,
    free_port,
    start,
    summary,
    victim_run,
    wait,
)
from spreader import check_gains

from infoprune.stages import run
from infoprune.stages.workers.group import Workers


def test_three_workers_get_the_same_from_fsdp_and_ddp_and_the_gains_worked_by_hand():
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "3"}
    ranks = [start([], ["spreader:main"], RANK=rank, **group) for rank in "012"]
    for code, output in [wait(rank) for rank in ranks]:
        assert code == 0 and "All alike" in output, output


def test_the_gain_under_accumulation_alone():
    check_gains("ddp", Workers(torch.device("cpu")), 5)


@pytest.mark.sweep
@pytest.mark.parametrize(("kind", "workers"), [("resnet", 3), ("transformer", 2)])
def test_a_sharded_run_ends_where_a_replicated_one_does(trained, tmp_path, kind, workers):
    settings = trained | {"shrink": "depth,width", "cut_macs": 0.7, "optimizer": "sgd", "accumulate": 2}
    settings |= {"nproc": workers, "batch_size": 180, "epochs": 1}
    if kind == "transformer":
        settings |= {"model": save_encoder(tmp_path / "hub"), "data": write_topics(tmp_path / "topics")}
        settings |= {"weights": None, "batch_size": 6, "epochs": 1.5, "precision": "fp32"}  # Three passes.
    else:
        model = f"{ROOT / 'tests/support/smooth.py'}:build"
        first = run(model, trained["data"], out=tmp_path / "start", **QUICK | {"train_epochs": 6})
        settings |= {"model": model, "weights": first / "stage_00/model.safetensors"}
    for each in ("ddp", "fsdp"):
        finish(["run", *flags(**settings, parallel=each, out=tmp_path / each)])
    assert all(
        f'"{move}"' in (tmp_path / "fsdp/stage_01/plan.json").read_text() for move in ("depth", "width")
    )
    whole, sharded = (
        safetensors.torch.load_file(tmp_path / each / "stage_01/model.safetensors")
        for each in ("ddp", "fsdp")
    )
    torch.testing.assert_close(sharded, whole, atol=1e-5, rtol=1e-4)


@pytest.mark.sweep
def test_kills_under_fsdp_and_adascale(digits, tmp_path):
    settings = {"nproc": 2, "parallel": "fsdp", "optimizer": "sgd", "stages": 1, "rounds": 2}
    settings |= {"train_epochs": 0.5, "epochs": 1, "accumulate": 2, "checkpoint_steps": 2}
    unbroken, words = ([*victim_run(digits, tmp_path / name, **settings), "--adascale"] for name in "ab")
    finish(unbroken)
    for place in ("0:training 6 1", "1:training 6 0"):
        assert wait(start(words, HARM=f"SIGKILL {place}"))[0] != 0
    moved = shutil.copytree(tmp_path / "b", tmp_path / "moved")
    *_, shards = sorted((moved / "stage_01/progress").glob("shards-*"))
    assert {each.name for each in shards.glob("*.distcp")} == {"__0_0.distcp", "__1_0.distcp"}
    alone = shutil.copytree(moved, tmp_path / "alone")
    flip_bit(alone / shards.relative_to(moved) / "__1_0.distcp")
    assert "is damaged" in finish(["resume", alone, "--nproc", 1])
    assert "resuming at step" in finish(words)
    assert differences(tmp_path / "b", tmp_path / "a") == []
    assert "resuming at step" in finish(["resume", moved, "--nproc", 3])
    assert summary(moved)["status"] == "finished"


@pytest.mark.filterwarnings("ignore:The validation images")
def test_adascale_follows_the_small_batchs_schedule(trained, tmp_path):
    settings = trained | {"remove": 2, "optimizer": "sgd", "lr": 0.01, "warmup": 0, "epochs": 2}
    folder = run(out=tmp_path / "run", adascale=True, **settings | {"batch_size": 60, "accumulate": 4})
    with (folder / "stage_01/train_log.csv").open() as file:
        gains, rates = zip(
            *((float(row["gain"]), float(row["lr"])) for row in csv.DictReader(file)), strict=True
        )
    small_steps = 2 * 360 // 15
    assert sum(gains[:-1]) < small_steps <= sum(gains) and 1 <= min(gains) < max(gains) <= 4
    expected = [0.01 * gain * (1 - int(sum(gains[:n])) / small_steps) for n, gain in enumerate(gains)]
    assert rates == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--adascale", "--accumulate", 2], "needs --optimizer sgd"),
        (["--adascale", "--optimizer", "sgd"], "Raise --nproc or --accumulate"),
        (["--adascale", "--optimizer", "sgd", "--minutes", 9], "cannot keep to --minutes"),
    ],
)
def test_refusals(digits, tmp_path, refused, words, message):
    assert message in refused("run", "--model", VICTIM, "--data", digits, "--out", tmp_path / "run", *words)
