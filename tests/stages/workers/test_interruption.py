"""Real processes on 127.0.0.1, really killed."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from encoders import save_encoder, write_topics
from harness import (
    VICTIM,
    differences,
    fill,
    finish,
    flags,
    flip_bit,
    free_port,
    snapshot,
    start,
    summary,
    torchrun,
    truncate,
    victim_run,
    wait,
    wait_until,
)

import infoprune
from infoprune.stages.store.folder import RunFolder

sweep = pytest.mark.sweep
# Each kill's fault point, a file that shows that it came so far, and one that it must not have come to.
PHASES = [
    ("0:training 15", "stage_00/progress/training-*", "stage_00/model.safetensors"),
    ("1:scoring 2", "stage_01/progress/scoring-*", "stage_01/scores.npy"),
    ("1:pricing 2", "stage_01/progress/pricing-*", "stage_01/losses.npy"),
    ("1:training 8", "stage_01/progress/training-*", "stage_01/model.safetensors"),
    ("1:writing 2", "stage_01/**/.*.partial", "stage_01/model.safetensors"),
    ("1:measuring 1", "stage_01/progress/training-*", "stage_01/model.safetensors"),
    ("2:training 8", "stage_02/progress/training-*", "stage_02/model.safetensors"),
]


def kill_in_turn(words, out, phases, workers):
    for turn, (point, evidence, ahead) in enumerate(phases):
        rank = 0 if "writing" in point or "pricing" in point else turn % workers  # The first writes alone.
        code, output = wait(start(words, HARM=f"SIGKILL {point} {rank}"))
        assert code != 0 and "Traceback" not in output, (point, output)
        assert list(out.glob(evidence)) and not list(out.glob(ahead)), (point, output)
        assert len(list(out.glob("stage_*/progress/training-*"))) <= 2


@pytest.fixture(scope="session")
def half_done(digits, tmp_path_factory):
    out = tmp_path_factory.mktemp("half") / "run"
    assert wait(start(victim_run(digits, out), HARM="SIGKILL 1:training 8 0"))[0] == -signal.SIGKILL
    return out


@pytest.fixture
def unfinished(half_done, tmp_path):
    return shutil.copytree(half_done, tmp_path / "moved")


@pytest.mark.parametrize("workers", [1, *(pytest.param(each, marks=sweep) for each in (2, 3))])
def test_killed_in_every_phase(digits, tmp_path, unbroken, workers):
    out = tmp_path / "run"
    words = victim_run(digits, out, nproc=workers)
    kill_in_turn(words, out, PHASES, workers)
    done = snapshot(out / "stage_00")
    assert "resuming at step" in finish(words)
    assert differences(out, unbroken(workers)) == []
    assert snapshot(out / "stage_00") == done
    assert not list(out.rglob("*.partial"))


@pytest.mark.parametrize(("name", "workers"), [("SIGINT", 1), ("SIGTERM", 2)])
def test_a_signal_saves_the_very_step(digits, tmp_path, unbroken, name, workers):
    out = tmp_path / "run"
    words = victim_run(digits, out, nproc=workers, checkpoint_steps=None)
    code, output = wait(start(words, HARM=f"{name} 0:training 8 {workers - 1}"))
    assert code == 128 + getattr(signal, name) and "Traceback" not in output
    assert output.count(f"infoprune resume {out}") == 1
    assert summary(out)["status"] == "interrupted"
    # Stage 0 names its training twice before the first step, and then after each.
    assert "resuming at step 6 " in finish(["resume", out])
    assert differences(out, unbroken(workers)) == []


def test_killed_after_the_last_stage(tmp_path, unbroken, cli):
    out = shutil.copytree(unbroken(1), tmp_path / "run")
    (out / "report.html").unlink()
    RunFolder(out).write_summary("running")
    assert "Next is the report." in cli("inspect", out).out
    finish(["resume", out])
    assert differences(out, unbroken(1)) == [] and (out / "report.html").exists()


def test_sigterm_to_the_launcher(digits, tmp_path):
    out = tmp_path / "run"
    launcher = start(victim_run(digits, out, nproc=2, train_epochs=1000))
    wait_until(lambda: list(out.glob("stage_00/progress/training-*")))
    launcher.terminate()
    code, output = wait(launcher)
    assert (code, summary(out)["status"]) == (143, "interrupted")
    assert "infoprune resume" in output and "Traceback" not in output


def test_one_writer_readers_and_a_killed_launcher(digits, tmp_path, unbroken, cli):
    out, marker = tmp_path / "run", tmp_path / "marker"
    words = victim_run(digits, out, nproc=2)
    launcher = start(words, HARM="linger 1:training 8 1", HARM_ONCE=str(marker))
    try:
        wait_until(marker.exists)
        second = cli(*victim_run(digits, out))
        assert second.code == 2 and "Another infoprune process" in second.err
        assert "Status: running, at stage 1 retraining" in cli("inspect", out).out
        assert cli("report", out).code == 0 and "is running" in (out / "report.html").read_text()
    finally:
        launcher.kill()
    wait_until(lambda: not RunFolder(out).is_being_written(), seconds=5)
    launcher.communicate(timeout=5)  # Ends only when every worker has let go of the pipe.
    assert "Status: interrupted" in cli("inspect", out).out
    finish(words)
    assert differences(out, unbroken(2)) == []


def test_a_killed_launcher_is_not_blamed_on_the_first_worker_to_follow_it(digits, tmp_path, cli):
    out = tmp_path / "run"
    code, output = wait(start(victim_run(digits, out, nproc=2), HARM="kill-launcher 0:training 8 1"))
    assert code == -signal.SIGKILL and "A worker died" not in output
    assert "Status: interrupted" in cli("inspect", out).out


@sweep
def test_torchrun_restarts_a_killed_rank(digits, tmp_path, unbroken):
    launcher = torchrun(
        "--nproc-per-node", 2, "--max-restarts", 1, "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"
    )
    marker = tmp_path / "marker"
    finish(
        victim_run(digits, tmp_path / "run"), launcher, HARM="SIGKILL 1:training 8 1", HARM_ONCE=str(marker)
    )
    assert marker.exists() and differences(tmp_path / "run", unbroken(2)) == []


def test_two_nodes_of_which_only_the_first_sees_the_run_folder(digits, tmp_path, unbroken):
    options = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port(), "--node-rank"]
    nodes = [start(victim_run(digits, tmp_path / f"node{node}"), torchrun(*options, node)) for node in (0, 1)]
    outcomes = [wait(node) for node in nodes]
    assert [code for code, _ in outcomes] == [0, 0], outcomes
    assert differences(tmp_path / "node0", unbroken(2)) == [] and not (tmp_path / "node1").exists()


def test_a_stopped_rank_times_out(digits, tmp_path):
    out, marker = tmp_path / "run", tmp_path / "marker"
    launcher = start(
        victim_run(digits, out, nproc=2, timeout=8), HARM="SIGSTOP 0:training 8 1", HARM_ONCE=str(marker)
    )
    wait_until(lambda: marker.exists() and summary(out)["status"] == "failed")
    assert any("no answer within --timeout (8 s)" in line for line in launcher.stdout)
    os.kill(int(marker.read_text()), signal.SIGKILL)  # torchrun would, 30 s later.
    assert wait(launcher)[0] == 1
    assert summary(out)["status"] == "failed" and "--timeout" in summary(out)["message"]


def test_an_error_on_one_rank_ends_all_with_its_message(digits, tmp_path):
    code, output = wait(start(victim_run(digits, tmp_path / "run", nproc=2), HARM="raise 0:training 8 1"))
    assert code == 1 and "the model's own fault" in output and "gloo" not in output
    assert "the model's own fault" in summary(tmp_path / "run")["message"]


def test_a_full_disk(unfinished, unbroken):
    code, output = wait(start(["resume", unfinished], HARM="fill-disk 1:training 2 0"))
    assert code == 1 and "Could not write" in output and "Traceback" not in output
    assert not list(unfinished.rglob("*.partial"))
    finish(["resume", unfinished])
    assert differences(unfinished, unbroken(1)) == []


@pytest.mark.parametrize(("damage", "count"), [(flip_bit, 1), (truncate, 1), (flip_bit, 2)])
def test_damaged_checkpoints_fall_back(unfinished, unbroken, cli, damage, count):
    paths = sorted(unfinished.glob("stage_01/progress/training-*"))
    assert len(paths) == 2
    for path in paths[-count:]:
        damage(path)
    result = cli("resume", unfinished)
    assert f"{paths[-1]} is damaged. Going on from the checkpoint before it" in result.err
    assert differences(unfinished, unbroken(1)) == []


@pytest.mark.parametrize("damage", [flip_bit, truncate, Path.unlink])
@pytest.mark.parametrize("name", ["stage_02/model.safetensors", "stage_01/scores.npy"])
def test_damage_beyond_repair_names_the_file_and_the_cure_works(
    run_copy, finished, cli, refused, damage, name
):
    damage(run_copy / name)
    assert f"{run_copy / name} is damaged" in refused("resume", run_copy)
    if damage is flip_bit and "model" in name:
        with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
            infoprune.load(run_copy)
        shutil.rmtree(run_copy / "stage_02")
        assert cli("resume", run_copy).code == 0 and differences(run_copy, finished) == []


@pytest.mark.parametrize("name", ["run.json", "stage_01/stage.json", "summary.json", "units.json"])
def test_damaged_records(run_copy, finished, cli, name):
    flip_bit(run_copy / name)
    result = cli("resume", run_copy)
    assert str(run_copy / name) in result.err and "damaged" in result.err
    if name == "units.json":
        assert (run_copy / name).read_bytes() == (finished / name).read_bytes()
    elif name == "summary.json":  # Its verdict names the folder, and its checksum follows.
        own = json.loads((run_copy / name).read_text().replace(str(run_copy), str(finished)))
        assert [key for key, each in summary(finished).items() if own[key] != each] == ["checksum"]
    else:
        assert result.code == 2


def test_resuming_on_other_workers_with_moved_data(unfinished, digits, tmp_path):
    output = finish(
        ["resume", unfinished, "--nproc", 2, "--data", shutil.copy(digits, tmp_path / "moved.npz")]
    )
    assert "no longer bit-identical" in output and "workers was 1, now 2" in output
    assert len(summary(unfinished)["stages"][-1]["removed"]) == 3


def test_a_run_outlives_its_weights_file(trained, tmp_path, cli):
    weights = shutil.copy(trained["weights"], tmp_path / "weights")
    out = infoprune.stages.run(
        out=tmp_path / "run", remove=1, stop_after="score", **trained | {"weights": weights}
    )
    weights.unlink()
    assert cli("resume", out).code == 0 and summary(out)["status"] == "finished"


@pytest.mark.parametrize(
    "target",
    [{"remove": 4}, {"shrink": "width,rank", "cut_macs": 0.5}],
    ids=["depth", "width and rank"],
)
def test_what_decides_is_bit_equal_on_any_number_of_workers(trained, tmp_path, target):
    settings = trained | target | {"stop_after": "select"}  # Two rounds: fewer than three workers.
    one, *others = (tmp_path / str(count) for count in (1, 2, 3))
    for out in (one, *others):
        finish(["run", *flags(out=out, nproc=out.name, **settings)])
    losses = np.load(one / "stage_01/losses.npy")
    assert losses.shape[0] == 2 and len(np.unique(losses[0])) > 4
    for other in others:
        for name in ("losses.npy", "scores.npy", "policy.npy", "plan.json"):
            assert (other / "stage_01" / name).read_bytes() == (one / "stage_01" / name).read_bytes(), name
        assert np.load(other / "stage_00/predictions.npy").shape == (101, 2)
        assert summary(other)["stages"][0]["test_top1"] == summary(one)["stages"][0]["test_top1"]


def test_fewer_images_than_ranks_sorted_by_class_with_one_cache(tmp_path):
    root = fill(tmp_path / "images", "ab", 3)
    output = finish(victim_run(root, tmp_path / "run", nproc=3, accumulate=2, data_dir=tmp_path))
    assert "4 train, 2 val" in output and summary(tmp_path / "run")["status"] == "finished"
    assert len(list((tmp_path / "decoded").glob("*.npy"))) == 1
    assert (tmp_path / "run/stage_00/train_log.csv").read_text().count("\n") == 3


def test_bad_input_on_several_workers_gives_one_message(tmp_path):
    root = fill(tmp_path / "images", "ab")
    truncate(root / "a" / "1.png")
    code, output = wait(start(victim_run(root, tmp_path / "run", nproc=2)))
    assert (code, output.count("1.png"), output.count("error: ")) == (2, 1, 1), output
    assert "Traceback" not in output


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=sweep)])
def test_a_mix_of_moves_is_killed_in_every_phase(digits, tmp_path, workers):
    settings = {"model": VICTIM.replace("build", "wide"), "remove": None, "shrink": "all", "cut_macs": 0.85}
    settings |= {"augment": "zoom-flip", "rounds": 2, "nproc": workers}
    finish(victim_run(digits, tmp_path / "unbroken", **settings))
    words = victim_run(digits, out := tmp_path / "run", **settings)
    phases = [
        ("1:pricing 1", "stage_01/scores.npy", "stage_01/progress/pricing-*"),
        ("1:pricing 2", "stage_01/progress/pricing-*", "stage_01/plan.json"),
        ("1:training 8", "stage_01/progress/training-*", "stage_01/model.safetensors"),
        ("2:pricing 2", "stage_02/progress/pricing-*", "stage_02/plan.json"),
    ]
    kill_in_turn(words, out, phases, workers)
    finish(words)
    assert differences(out, tmp_path / "unbroken") == []
    plans = [json.loads((each / "stage_02/plan.json").read_text()) for each in (out, tmp_path / "unbroken")]
    assert plans[0] == plans[1] and len({cut["move"] for cut in plans[0]}) >= 3


@pytest.mark.parametrize(
    ("quantize", "places", "workers"),
    [
        ("int8", ["1:training 6"], 1),
        pytest.param("int8", ["1:calibrating 1", "1:training 6"], 2, marks=sweep),
        ("shift", ["1:training 8"], 1),
    ],
)
def test_killed_while_quantising(digits, tmp_path, quantize, places, workers):
    settings = {"model": VICTIM.replace("build", "wide"), "remove": 0, "quantize": quantize, "nproc": workers}
    settings |= {"train_epochs": 1}
    finish(victim_run(digits, tmp_path / "unbroken", **settings))
    out = tmp_path / "run"
    words = victim_run(digits, out, **settings)
    for place in places:
        code, output = wait(start(words, HARM=f"SIGKILL {place} {workers - 1}"))
        assert code != 0 and len(summary(out)["stages"]) == 1, output
    assert "resuming at step" in finish(words)
    assert differences(out, tmp_path / "unbroken") == [] and summary(out)["stages"][1][quantize]


@pytest.mark.parametrize(("head", "task", "workers"), [("classifier", "auto", 1), ("encoder", "match", 2)])
@pytest.mark.sweep
def test_a_run_on_texts_resumes_to_the_same_bits(tmp_path, head, task, workers):
    settings = {"model": save_encoder(tmp_path / "hub", head=head), "data": write_topics(tmp_path / "topics")}
    settings |= {"task": task, "nproc": workers, "shrink": "all", "cut_macs": 0.5, "epochs": 12, "rounds": 2}
    words = ["run", *flags(**settings, batch_size=16, checkpoint_steps=20, device="cpu"), "--out"]
    finish([*words, tmp_path / "unbroken"])
    process = start([*words, out := tmp_path / "run"])
    wait_until(lambda: list(out.glob("stage_01/progress/training-*.pt")))
    process.kill()
    wait(process)
    wait_until(lambda: not RunFolder(out).is_being_written())
    assert "resuming at step" in finish(["resume", out])
    assert differences(out, tmp_path / "unbroken") == []
