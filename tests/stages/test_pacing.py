"""`plan`, `--minutes` and the overall bar. Clocks are simulated, so that no test rests on a speed."""

import json
import re
from types import SimpleNamespace

import pytest
from harness import VICTIM, differences, flags, summary

from infoprune.backends.clock import Clock
from infoprune.errors import RunError
from infoprune.runs.reader import RunFiles
from infoprune.stages import run, session
from infoprune.stages.judge.collapse import collapse_of
from infoprune.stages.pacing import forecast, outlook, progress
from infoprune.stages.setup.reach import can_export
from infoprune.stages.training.step import Stepper

pytestmark = pytest.mark.filterwarnings("ignore:The validation images", "ignore:.*ccuracy")


@pytest.fixture
def trained(trained):
    """Few of these tests look at quality, so a small model with random weights will do."""
    return trained | {"model": VICTIM, "weights": None, "train_epochs": 0}


@pytest.fixture
def clock(monkeypatch):
    """A machine on which a training step takes two seconds, or as `pace` says, and all else no time."""
    now = SimpleNamespace(seconds=0.0, stops_at=None, pace=lambda _: 2)
    step = Stepper.__call__

    def stepping(*arguments):
        now.seconds += now.pace(now.seconds)
        if now.seconds == now.stops_at:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    monkeypatch.setattr(Stepper, "__call__", stepping)
    monkeypatch.setattr(session, "measured_rates", lambda *_: (1e-6, 2, 0))
    return now


@pytest.mark.parametrize(
    ("changes", "pace"),
    [
        ({"remove": 2}, lambda now: 2 if now < 100 else 7),
        ({"remove": 2, "stages": 2, "train_epochs": None}, lambda _: 2),
        ({"remove": 1, "quantize": "shift"}, lambda now: 6 if now < 60 else 2),
    ],
    ids=["slowing", "steady", "quickening"],
)
def test_a_budget_is_used_and_kept_whatever_the_machines_speed(trained, tmp_path, clock, changes, pace):
    clock.pace = pace
    folder = RunFiles(run(out=tmp_path / "run", **trained | {"epochs": None, "minutes": 4} | changes))
    assert 0.95 * 240 < clock.seconds <= 240
    for stage in folder.results()[0 if "train_epochs" in changes else 1 :]:
        log = folder.log(stage.stage)
        assert stage.epochs == pytest.approx(log[-1].epoch, 1e-3) and log[-1].lr < 0.1 * max(
            row.lr for row in log
        )


@pytest.mark.parametrize(("seconds", "rounds"), [(25, 16), (50, 4), (100, 1)])
def test_a_search_that_would_take_much_of_the_budget_gets_fewer_samples(
    trained, tmp_path, clock, monkeypatch, seconds, rounds
):
    monkeypatch.setattr(forecast.Forecast, "search", lambda _, effort=1: seconds * effort)
    settings = trained | {"epochs": None, "minutes": 4, "remove": 1, "rounds": 16, "stop_after": "score"}
    assert len(RunFiles(run(out=tmp_path / "run", **settings)).array(1, "scores.npy")) == rounds


def test_a_climb_on_the_clock_resumes_exactly_and_a_further_budget_is_kept_too(
    trained, tmp_path, clock, counted_clock, cli
):
    settings = trained | {"epochs": None, "minutes": 4, "speedup": 1.55, "checkpoint_steps": 5}
    unbroken, out = run(out=tmp_path / "unbroken", **settings), tmp_path / "run"
    assert len(summary(unbroken)["stages"]) == 3 and 0.95 * 240 < clock.seconds <= 240
    for stop in (24, 94):  # In each stage's training, between two checkpoints.
        clock.seconds, clock.stops_at = 0, stop
        with pytest.raises(KeyboardInterrupt):
            run(out=out, **settings)
    assert summary(out)["result_stage"] == 1
    clock.seconds = 1e6
    assert differences(run(out=out, **settings), unbroken) == []

    clock.seconds, clock.stops_at = 0, None
    assert "already finished" in cli("resume", out).err and not clock.seconds
    assert cli("resume", out, "--minutes", 4).code == 0 and 0.95 * 240 < clock.seconds <= 240
    *_, before, after = summary(out)["stages"]
    assert (after["stage"], after["macs"], after["speedup"]) == (3, before["macs"], before["speedup"])


def test_slow_measuring_makes_the_strides_longer_and_leaves_most_time_to_training(
    trained, tmp_path, clock, counted_clock, monkeypatch
):
    time_served = Clock.time_served

    def slowly(*arguments):
        clock.seconds += 25
        return time_served(*arguments)

    monkeypatch.setattr(Clock, "time_served", slowly)
    clock.pace = lambda _: 5
    folder = RunFiles(run(out=tmp_path / "run", **trained | {"epochs": None, "minutes": 10, "speedup": 2.7}))
    start, *later = folder.results()
    after_start = clock.seconds - folder.manifest(start.stage).timings["ended at"]
    assert 5 * sum(len(folder.log(each.stage)) for each in later) > 0.7 * after_start
    assert 1 < len(later) < 4 and later[-1].speedup >= 2.7 and 0.9 * 600 < clock.seconds < 1.1 * 600


def test_a_budget_follows_a_new_target_and_remembers_stage_0(trained, tmp_path, clock, cli):
    settings = trained | {
        "epochs": None,
        "minutes": 4,
        "train_epochs": None,
        "remove": 1,
        "stop_after": "score",
    }
    folder = run(out=tmp_path / "run", **settings)
    assert cli("resume", folder, "--remove", 3, "--stages", 3).code == 0
    epochs = [stage["epochs"] for stage in summary(folder)["stages"][1:]]
    assert 0.9 * 240 < clock.seconds <= 240 and len(epochs) == 3 and max(epochs) < 1.2 * min(epochs)


def test_too_small_a_budget_is_refused_with_one_that_does(trained, tmp_path, clock, refused, cli):
    words = ["run", *flags(**trained | {"epochs": None, "remove": 2, "out": tmp_path / "run"})]
    assert "not both" in refused(*words, "--minutes", 9, "--epochs", 1)
    least = re.search(r"at least ([\d.]+)\.", refused(*words, "--minutes", 0.1))[1]
    assert not (tmp_path / "run").exists() and not clock.seconds
    assert cli(*words, "--minutes", least).code == 0 and clock.seconds <= 60 * float(least)


def test_a_budget_that_the_search_would_use_up_is_refused(trained, tmp_path, clock, refused, monkeypatch):
    monkeypatch.setattr(forecast.Forecast, "search", lambda _, effort=1: 100)
    words = flags(**trained | {"epochs": None, "remove": 2, "minutes": 4, "out": tmp_path / "run"})
    least = float(re.search(r"at least ([\d.]+)\.", refused("run", *words))[1])
    assert 300 < 60 * least < 400  # The search, and twice as long to retrain.


def test_a_collapse_under_a_budget_names_its_steps_and_asks_for_minutes(trained, tmp_path, clock):
    folder = RunFiles(run(out=tmp_path / "run", **trained | {"epochs": None, "minutes": 1, "remove": 1}))
    start, end = folder.results()
    said = collapse_of(folder, start, end.model_copy(update={"failure": "It is broken."}), 100)
    assert f"left it {clock.seconds / 2:.0f} steps" in said and "more --minutes" in said


def test_a_plan_trains_nothing_and_its_run_is_the_same_and_reuses_its_timings(
    trained, tmp_path, cli, refused, counted_clock, monkeypatch
):
    settings = trained | {
        "model": "resnet20",
        "shrink": "all",
        "speedup": 2,
        "stages": 1,
        "out": tmp_path / "run",
    }
    monkeypatch.setattr("infoprune.backends.clock.Clock.int8_alone", lambda _: 1.7)
    found = json.loads(cli("plan", *flags(**settings), "--json").out)
    speedups = [each["speedup"] for each in found["options"]]
    assert speedups == sorted(speedups) and len(speedups) >= 3 and any(1.6 < each < 2.3 for each in speedups)
    assert found["int8_alone"] == 1.7 and found["minutes"] > 0
    assert not list((tmp_path / "run").rglob("*.safetensors")) and not list((tmp_path / "run").rglob("*.pt"))
    shown = cli("plan", *flags(**settings)).out
    assert "--speedup 2 is within reach" in shown
    assert f"{speedups[0]:.2f}×" in shown and shown.endswith(f"infoprune resume {tmp_path / 'run'}\n")

    unplanned = run(**settings | {"out": tmp_path / "unplanned"})
    monkeypatch.delattr(Clock, "time_layers")
    assert cli("resume", tmp_path / "run").code == 0
    assert differences(tmp_path / "run", unplanned) == []
    assert "has begun" in refused("plan", *flags(**settings))


def test_a_plan_leaves_out_a_cut_that_is_slower_and_dearer_than_another(
    trained, tmp_path, cli, counted_clock, monkeypatch
):
    monkeypatch.setattr("infoprune.backends.clock.Clock.int8_alone", lambda _: 1.7)
    found = [outlook.Reach(speedup, "", loss, []) for speedup, loss in [(1.5, 0.1), (1.9, 0.5), (2.4, 0.3)]]
    monkeypatch.setattr(outlook, "_within_reach", lambda *_: found)
    shown = cli("plan", *flags(**trained, shrink="all", speedup=2, out=tmp_path / "run"), "--json")
    assert [each["speedup"] for each in json.loads(shown.out)["options"]] == [1.5, 2.4]


def test_the_overall_bar_only_advances_and_tells_the_time_left(trained, tmp_path, monkeypatch):
    seen, show = [], progress.Overall.show

    def watching(self, epochs):
        show(self, epochs)
        seen.extend([(self.bar.n, self.bar.postfix)] if self.bar is not None else [])

    monkeypatch.setattr(progress.Overall, "show", watching)
    run(out=tmp_path / "run", **trained | {"remove": 2, "stages": 2, "epochs": 2})
    shares = [share for share, _ in seen]
    assert shares == sorted(shares) and shares[0] == 0 and len(set(shares)) > 20 and shares[-1] == 1
    assert re.fullmatch(r"about \d+ s left", seen[-1][1])


def test_work_from_a_checkpoint_does_not_shorten_the_time_left(monkeypatch):
    overall = progress.Overall(epochs=1)
    for now, epochs in (0, None), (1, 0.8), (11, 0.85):
        monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda now=now: now))
        overall.show(epochs)
    assert overall.bar.postfix == "about 30 s left"
    overall.close()


def test_under_a_budget_the_bar_counts_down_to_its_end(trained, tmp_path, monkeypatch):
    seen, close = [], progress.Overall.close
    monkeypatch.setattr(progress.Overall, "close", lambda self: (seen.append(self.bar.postfix), close(self)))
    run(out=tmp_path / "run", **trained | {"epochs": None, "minutes": 300, "stop_after": "score"})
    assert seen == ["about 5.0 h left"]


def test_the_rates_of_a_run_with_no_labels_are_measured(trained, tmp_path):
    folder = run(
        out=tmp_path / "run",
        **trained | {"epochs": None, "minutes": 99, "task": "match", "stop_after": "score"},
    )
    timings = json.loads((folder / "stage_00/stage.json").read_text())["timings"]
    assert timings["seconds: step"] > 0 and timings["seconds: forward"] > 0


def test_a_budget_in_float_needs_no_model_that_can_be_quantised(trained, tmp_path, monkeypatch):
    monkeypatch.delattr("infoprune.backends.onnxruntime.int8.GraphWriter")
    monkeypatch.setattr(session, "can_export", can_export)
    settings = trained | {"epochs": None, "minutes": 99, "runtime": "onnx", "stop_after": "score"}
    with pytest.raises(RunError, match="cannot be exported as int8"):
        run(out=tmp_path / "int8", quantize="int8", **settings)
    assert summary(run(out=tmp_path / "float", **settings))["status"] == "paused"
