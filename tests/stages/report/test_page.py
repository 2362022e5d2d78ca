import csv
import io
import json
import re
import shlex
from html import unescape
from itertools import pairwise

import numpy as np
import pytest
from curves import write_curve
from harness import QUICK, differences, summary
from torch import nn
from victim import Block

from infoprune.moves.attribution import layer_shares
from infoprune.runs.reader import RunFiles
from infoprune.stages import run
from infoprune.stages.report.samples import changed_samples


def test_the_report_is_self_contained_and_its_command_reproduces_the_run(
    finished, digits, tmp_path, cli, monkeypatch
):
    monkeypatch.chdir(digits.parent)  # The report gives only the last part of a path.
    page = (finished / "report.html").read_text()
    assert page.index("The target is met") < page.index('id="curve"') < page.index("<table")
    assert page.count("<svg") == 5
    assert not re.search(r"""<script|<link|(src|href)=["'](?!#|data:)""", page)
    assert (page.count("<small>stage 1"), page.count("<small>stage 2"), page.count("<small>kept")) == (
        2,
        2,
        5,
    )
    _, *words = shlex.split(unescape(re.search("<pre>(.*)</pre>", page).group(1)))
    assert cli(*words, "--out", tmp_path / "again").code == 0
    assert differences(tmp_path / "again", finished) == []


def test_awkward_names_stay_text(digits, tmp_path, cli):
    model = nn.Sequential(nn.Conv2d(1, 16, 1))
    for name, layer in {
        "<b>": Block(),
        "=1+1": Block(),
        "$猫^$": Block(),
        "flat": nn.Flatten(),
        "head": nn.Linear(1024, 10),
    }.items():
        model.add_module(name, layer)
    arrays = dict(np.load(digits))
    np.savez(tmp_path / "<i>.npz", **arrays, classes=[f"<b>{digit}猫" for digit in range(10)])
    settings = QUICK | {"train_epochs": 3, "remove": 2, "lr": 30, "epochs": 0.2}  # So that classes lose.
    out = run(model, tmp_path / "<i>.npz", out=tmp_path / "run", **settings)
    page = (out / "report.html").read_text("utf-8")
    assert re.search(r"<td>&lt;b&gt;\d猫", page) and 'title="&lt;b&gt;"' in page
    assert "<i>" not in page and page.count("<b>") == 3  # The three headline figures.
    rows = csv.DictReader(io.StringIO(cli("inspect", out, "--csv").out))
    assert [row["name"] for row in rows] == ["<b>", "'=1+1", "$猫^$"]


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


def test_runs_side_by_side(finished, trained, tmp_path, cli, refused):
    other = run(out=tmp_path / "run", **trained | {"remove": 1, "stop_after": "score"})
    found = json.loads(cli("inspect", finished, other, "--json").out)
    assert found["differing_settings"]["remove"] == [4, 1] and "data" not in found["differing_settings"]
    rows = [line.split() for line in cli("inspect", finished, other).out.splitlines()]
    ends = [f"{summary(each)['stages'][-1]['test_top1']:.2f}" for each in (finished, other)]
    assert ["status", "finished", "paused"] in rows and ["test", "top-1", *ends] in rows
    assert ["--stages", "2", "not", "set"] in rows and not found["cautions"]
    assert "one run at a time" in refused("inspect", finished, other, "--csv")


def test_crowded_stages_keep_their_labels_apart_and_say_why_they_were_passed_over(finished, tmp_path, cli):
    speedups = [1.99, 2, 2.01, 2.6, 2.62, 3.4, 3.4, 3.41, 4.4, 4.4, 4.41, 30]
    losses = [0, 0, 0, 0, 0, 0.4, 0.2, -0.3, 3, 2.5, 2, 60]
    folder = write_curve(finished, tmp_path / "run", speedups, losses, max_drop=1)
    assert cli("report", folder.path).code == 0
    page = (folder.path / "report.html").read_text()
    for chart in re.findall("<svg.*?</svg>", page, re.S)[:2]:  # The wide one, and the phone's.
        labels = re.findall(
            r'id="label-\d+">\s*<text style="[^"]*?([\d.]+)px[^>]* x="([\d.]+)"[^>]*>(.*?)<', chart
        )
        # No digit of the chart's font is wider than 0.7 em.
        spans = sorted((float(x), 0.35 * float(size) * len(text)) for size, x, text in labels)
        assert len(spans) == 13 and all(x + half < y - other for (x, half), (y, other) in pairwise(spans))
        assert all(each in chart for each in ("the pick: stage 8", "limit: 1 point", "off the scale"))
    outcomes = re.findall(r"<td>([^<]*)</td></tr>", page)[:13]
    assert outcomes[8] == "result" and outcomes[1] == "slower than stage 8"
    assert outcomes[6] == "loses more than stage 8" and outcomes[9].startswith("past --max-drop: loses about")
