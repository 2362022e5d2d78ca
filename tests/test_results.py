"""The docs' tables are what the benchmarks recorded."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
DRAW = runpy.run_path(str(BENCHMARKS / "draw.py"))
RECORDER = """
import sys
from results import record
seed = int(sys.argv[1])
row = {"Method": "ours", "Seed": seed, "Speed-up": 2.0, "Top-1": 90.0 + seed**2, "Cut": None}
record("trial", row, keys=2)
"""


@pytest.mark.parametrize("page", DRAW["PAGES"], ids=lambda page: page.name)
def test_pages_hold_what_is_drawn(page):
    text = page.read_text("utf-8")
    assert text == DRAW["redrawn"](text), "Run: python benchmarks/draw.py"


def test_every_recorded_table_is_on_a_page_and_names_no_path():
    shown = {found[2] for page in DRAW["PAGES"] for found in DRAW["MARKED"].finditer(page.read_text("utf-8"))}
    for path in DRAW["RESULTS"].glob("*.json"):
        assert path.stem in shown
        assert not [row for row in json.loads(path.read_text("utf-8"))["rows"] if " /" in row["command"]]


def test_seeds_from_separate_processes_are_gathered_and_another_versions_rows_go(tmp_path):
    (script := tmp_path / "trial.py").write_text(RECORDER)
    earlier = {"machine": "Z80", "infoprune": "0.0.1", "torch": "1.0", "rows": [{"Method": "old", "Seed": 0}]}
    (tmp_path / "trial.json").write_text(json.dumps(earlier))
    environment = os.environ | {"BENCHMARK_RESULTS": str(tmp_path), "PYTHONPATH": str(BENCHMARKS)}
    processes = [
        subprocess.Popen(
            [sys.executable, script, seed, "--data", tmp_path, f"--out={tmp_path}"], env=environment
        )
        for seed in "0122"
    ]
    assert [process.wait() for process in processes] == [0] * 4

    page = DRAW["redrawn"]("Before\n<!-- table trial -->\nstale\n<!-- end -->\nAfter", tmp_path)
    assert [line for line in page.splitlines() if line.startswith("|")] == [
        "| Method | Seeds | Speed-up | Top-1 |",
        "| --- | --- | --- | --- |",
        "| ours | 3 | 2.00× | 91.67 (90.00 to 94.00) |",
    ]
    assert "python benchmarks/trial.py 1 --data DATA --out OUT\n" in page
    assert page.startswith("Before") and page.endswith("After") and "stale" not in page
