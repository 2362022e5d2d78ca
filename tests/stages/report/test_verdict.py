import json
import re
from dataclasses import replace

import numpy as np
import pytest
from harness import flags, summary

from infoprune.moves.attribution import layer_shares
from infoprune.runs.reader import RunFiles
from infoprune.stages import run
from infoprune.stages.judge.change import change_of, paired_interval
from infoprune.stages.judge.verdict import verdict_of
from infoprune.stages.report.samples import changed_samples


def test_the_interval_is_that_of_agresti_and_min():
    wins, losses, count = 9.5, 16.5, 202  # Half a sample is added to each cell of the table.
    half = 1.96 * np.sqrt(wins + losses - (wins - losses) ** 2 / count) / count
    expected = 100 * ((wins - losses) / count + np.array([-half, half]))
    assert paired_interval(np.repeat([1.0, -1, 0], [9, 16, 175])) == pytest.approx(expected)


@pytest.mark.parametrize("count", [30, 300])
def test_the_interval_covers_the_true_change(count):
    draws = np.random.default_rng(0).choice([1.0, -1, 0], (1000, count), p=[0.02, 0.05, 0.93])
    assert np.mean([low <= -3 <= high for low, high in map(paired_interval, draws)]) > 0.93


def test_the_verdict_comes_last_and_its_command_works(trained, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = cli("run", *flags(**trained, remove=1, out="a b")).out.rpartition("\n\n")[2].splitlines()
    assert re.fullmatch(
        r"Verdict: The target is met\. The result is .*×.*, with \d+% fewer MACs, at \S+ points\.", lines[0]
    )
    assert [line.split()[0] for line in lines[1:]] == [
        "Speed:",
        "Top-1:",
        "Size:",
        "Target:",
        "Note:",
        "Next:",
    ]
    assert "101 test images are too few to tell whether the loss is within 1 point" in lines[-2]
    assert lines[-1].endswith(f"infoprune export '{tmp_path}/a b' --to model.onnx")


@pytest.mark.parametrize(
    ("config", "interval", "alone", "met", "caution"),
    [
        ({"speedup": 99}, (-0.5, 0.5), 0, False, None),
        ({"max_drop": 1}, (-4, -2), 0, False, None),
        ({}, (-4, -2), 0, True, "clearly more than 1 point"),
        ({"max_drop": 3}, (-4, -2), 0, True, "within 3 points"),
        ({}, (-0.5, 0.5), 50, True, "int8 alone would have done as well, at 50.00×"),
        ({}, (-0.5, 0.5), 0.01, True, None),
    ],
)
def test_what_the_verdict_says(finished, config, interval, alone, met, caution):
    class Edited(RunFiles):
        def run(self):
            return replace(stored := super().run(), config=stored.config | config)

        def manifest(self, stage):
            return replace(super().manifest(stage), timings={"int8 alone": alone})

    files = Edited(finished)
    results = [each.model_copy(update={"val_top1": 90, "timing_noisy": False}) for each in files.results()]
    verdict = verdict_of(
        files, results, replace(change_of(files, results[0], results[-1]), interval=interval)
    )
    assert verdict.target_met == met
    assert ("as measured" in verdict.headline) == ("max_drop" in config and met)
    assert [caution in each for each in verdict.cautions] == ([True] if caution else [])


def test_the_report_accounts_for_every_mac_and_shows_changed_answers_only_on_request(trained, tmp_path, cli):
    settings = trained | {"shrink": "all", "cut_macs": 0.9, "image_size": 8, "epochs": 0}
    with pytest.warns(UserWarning):
        files = RunFiles(run(out=tmp_path / "run", **settings))
    start, end = files.results()
    layers, plan = layer_shares(files, 1), {cut.move: cut.changes for cut in files.plan(1)}
    assert sum(sum(each.macs.values()) for each in layers) == pytest.approx(start.macs)
    assert sum(each.macs["kept"] for each in layers) == end.macs
    assert {move for each in layers for move, macs in each.macs.items() if macs} == {"kept", *plan}
    assert {each.name.rpartition(".")[0] for each in layers if each.macs["depth"]} == set(end.removed)
    page = files.path / "report.html"
    assert "<img" not in page.read_text() and not list(files.path.rglob("changed.json"))
    assert str(tmp_path.parent) not in page.read_text() and "--weights model.safetensors" in page.read_text()
    (before, after), changed = (
        (files.array(stage, "predictions.npy") for stage in (0, 1)),
        changed_samples(files, {}),
    )
    for each in changed:
        row = int(each.sample.split()[1])
        assert [each.label, each.before, each.after] == [
            *before[row],
            after[row, 1],
        ] and each.before != each.after
    assert cli("report", files.path, "--samples").code == 0
    assert page.read_text().count("<img") == len(changed) > 0


def test_a_result_that_gains_nothing_says_so(finished):
    files = RunFiles(finished)
    start = files.results()[0]
    same = start.model_copy(update={"stage": 1, "speedup": 1.003, "speedup_interval": (0.99, 1.01)})
    verdict = verdict_of(files, [start, same], change_of(files, start, same))
    assert verdict.headline.startswith("Nothing was gained") and not verdict.target_met


def test_runs_side_by_side(finished, trained, tmp_path, cli, refused):
    other = run(out=tmp_path / "run", **trained | {"remove": 1, "stop_after": "score"})
    found = json.loads(cli("inspect", finished, other, "--json").out)
    assert found["differing_settings"]["remove"] == [4, 1] and "data" not in found["differing_settings"]
    rows = [line.split() for line in cli("inspect", finished, other).out.splitlines()]
    ends = [f"{summary(each)['stages'][-1]['test_top1']:.2f}" for each in (finished, other)]
    assert ["status", "finished", "paused"] in rows and ["test", "top-1", *ends] in rows
    assert ["--stages", "2", "not", "set"] in rows and not found["cautions"]
    assert "one run at a time" in refused("inspect", finished, other, "--csv")
