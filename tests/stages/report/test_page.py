import csv
import io
import re
import shlex
from html import unescape

import numpy as np
from harness import QUICK, differences
from torch import nn
from victim import Block

from infoprune.stages import run


def test_the_report_is_self_contained_and_its_command_reproduces_the_run(
    finished, digits, tmp_path, cli, monkeypatch
):
    monkeypatch.chdir(digits.parent)  # The report gives only the last part of a path.
    page = (finished / "report.html").read_text()
    assert page.index("The target is met") < page.index("as fast") < page.index("<table")
    assert page.count("<svg") == 4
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
