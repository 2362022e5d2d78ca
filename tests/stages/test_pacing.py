"""`plan`, `--minutes` and the overall bar. Clocks are simulated, so that no test rests on a speed."""

import json
import re
from types import SimpleNamespace

import pytest
from harness import differences, flags, summary

from infoprune.backends.clock import Clock
from infoprune.errors import RunError
from infoprune.runs.reader import RunFiles
from infoprune.stages import run
from infoprune.stages.pacing import budget, outlook, progress, schedule
from infoprune.stages.pacing.rates import Rates
from infoprune.stages.steps.recover import Recovery
from infoprune.stages.training.step import Stepper

pytestmark = pytest.mark.filterwarnings("ignore:The validation images", "ignore:.*ccuracy")


@pytest.fixture
def clock(monkeypatch):
    """A machine on which a training step takes two seconds, and all else next to nothing."""
    now, step = SimpleNamespace(seconds=0.0, stops_at=None), Stepper.__call__

    def stepping(*arguments):
        now.seconds += 2
        if now.seconds == now.stops_at:
            raise KeyboardInterrupt
        return step(*arguments)

    simulated = SimpleNamespace(monotonic=lambda: now.seconds)
    for module in (budget, schedule, "infoprune.stages.session"):
        monkeypatch.setattr(f"{getattr(module, '__name__', module)}.time", simulated)
    monkeypatch.setattr(Stepper, "__call__", stepping)
    monkeypatch.setattr(Recovery, "step_seconds", lambda *_: (2, 2))
    monkeypatch.setattr(schedule, "measured_rates", lambda *_: Rates(1e-6, 2, 0, 0))
    return now


@pytest.mark.parametrize(
    "changes",
    [{"remove": 2}, {"remove": 2, "stages": 2, "weights": None}, {"remove": 1, "quantize": "shift"}],
)
def test_a_budget_is_used_and_kept(trained, tmp_path, clock, changes):
    folder = run(out=tmp_path / "run", **trained | {"epochs": None, "minutes": 4} | changes)
    assert 0.9 * 240 < clock.seconds <= 240
    assert all(stage["epochs"] for stage in summary(folder)["stages"][0 if "weights" in changes else 1 :])


@pytest.mark.parametrize(("seconds", "rounds"), [(45, 16), (60, 4), (120, 1)])
def test_a_search_that_would_take_over_a_fifth_of_the_budget_gets_fewer_samples(
    trained, tmp_path, clock, monkeypatch, seconds, rounds
):
    monkeypatch.setattr(budget.Forecast, "search", lambda _, effort=1: seconds * effort)
    settings = trained | {"epochs": None, "minutes": 4, "remove": 1, "rounds": 16, "stop_after": "score"}
    assert len(RunFiles(run(out=tmp_path / "run", **settings)).array(1, "scores.npy")) == rounds


def test_a_resumed_run_keeps_its_decisions_and_counts_its_finished_stages(trained, tmp_path, clock):
    settings = trained | {"epochs": None, "minutes": 4, "remove": 2, "stages": 2, "checkpoint_steps": 5}
    unbroken = run(out=tmp_path / "unbroken", **settings)
    clock.seconds, clock.stops_at = 0, 180
    with pytest.raises(KeyboardInterrupt):
        run(out=tmp_path / "run", **settings)
    clock.seconds = 1e6
    assert differences(run(out=tmp_path / "run", **settings), unbroken) == []


def test_a_budget_follows_a_new_target_and_remembers_stage_0(trained, tmp_path, clock, cli):
    settings = trained | {"epochs": None, "minutes": 6, "weights": None, "remove": 1, "stop_after": "score"}
    folder = run(out=tmp_path / "run", **settings)
    assert cli("resume", folder, "--remove", 3, "--stages", 3).code == 0
    epochs = [stage["epochs"] for stage in summary(folder)["stages"][1:]]
    assert 0.9 * 360 < clock.seconds <= 360 and len(epochs) == 3 and max(epochs) < 1.2 * min(epochs)


def test_too_small_a_budget_is_refused_with_one_that_does(trained, tmp_path, clock, refused, cli):
    words = ["run", *flags(**trained | {"epochs": None, "remove": 2, "out": tmp_path / "run"})]
    assert "not both" in refused(*words, "--minutes", 9, "--epochs", 1)
    least = re.search(r"at least ([\d.]+)\.", refused(*words, "--minutes", 0.1))[1]
    assert not (tmp_path / "run").exists() and not clock.seconds
    assert cli(*words, "--minutes", least).code == 0 and clock.seconds <= 60 * float(least)


def test_a_plan_trains_nothing_and_its_run_is_the_same_and_reuses_its_timings(
    trained, tmp_path, cli, refused, counted_clock, monkeypatch
):
    settings = trained | {"shrink": "all", "speedup": 2, "out": tmp_path / "run"}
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
    seen, at = [], progress.Overall.at

    def watching(self, *place):
        at(self, *place)
        seen.append((self.bar.n, self.bar.postfix))

    monkeypatch.setattr(progress.Overall, "at", watching)
    run(out=tmp_path / "run", **trained | {"remove": 2, "stages": 2, "epochs": 2})
    shares = [share for share, _ in seen]
    assert shares == sorted(shares) and shares[0] == 0 and len(set(shares)) > 20 and 0.6 < shares[-1] < 1
    assert re.fullmatch(r"about \d+ s left", seen[-1][1])


def test_work_from_a_checkpoint_does_not_shorten_the_time_left(monkeypatch):
    overall = progress.Overall({(0, "training"): 1})
    for now, fraction, is_resumed in (0, 0, False), (1, 0.8, True), (11, 0.85, False):
        monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda now=now: now))
        overall.at(0, "training", fraction, is_resumed)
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
    settings = trained | {"epochs": None, "minutes": 99, "runtime": "onnx", "stop_after": "score"}
    with pytest.raises(RunError, match="cannot be exported as int8"):
        run(out=tmp_path / "int8", quantize="int8", **settings)
    assert summary(run(out=tmp_path / "float", **settings))["status"] == "paused"
