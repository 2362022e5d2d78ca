import re
import shlex
from dataclasses import replace

import pytest
from curves import write_curve
from harness import flags, summary

from infoprune.runs.reader import RunFiles
from infoprune.runs.records import OWN_TASK


def test_the_verdict_comes_last_and_names_one_file(trained, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = cli("run", *flags(**trained, remove=1, out="a b")).out.rpartition("\n\n")[2].splitlines()
    assert re.fullmatch(
        r"Verdict: unproven\. The target is met\. Stage \d is .*×.*, with \d+% fewer MACs, at \S+ points\.",
        lines[0],
    )
    assert [line.split()[0] for line in lines[1:]] == "Speed: Top-1: Size: Target: Why: Next: Ship:".split()  # noqa: SIM905
    assert "101 test images are too few to tell whether the loss is within the limit of 1 point" in lines[-3]
    assert shlex.split(lines[-2])[1:] == ["infoprune", "export", f"{tmp_path}/a b", "--to", "model.onnx"]
    assert lines[-1].split()[1] == "model.onnx,"
    assert summary(tmp_path / "a b")["verdict"]["lines"] == lines


@pytest.mark.parametrize(
    ("losses", "given", "expected", "words"),
    [
        ([0, 0.2], {"max_drop": 1}, (2, "holds", True), "within the limit of 1 point"),
        ([0, 0.2], {"max_drop": 1, "test": 0}, (2, "holds", True), "20,000 validation images"),
        ([0, 0.2], {"max_drop": 1, "test": 150}, (2, "unproven", True), "unseen images would settle it"),
        ([0, 0], {"speedup": 3, "test": 0, "record": {"val_flatters": True}}, (2, "unproven", True), "Fresh"),
        ([0, 3], {"max_drop": 1}, (1, "holds", True), "--max-drop 1; by the curve"),
        ([0, 3], {"max_drop": 1, "speedup": 3}, (1, "holds", False), "falls short of --speedup 3, at 2."),
        ([0, 3], {"speedup": 3}, (2, "fails", True), "if you accept that loss"),
        ([3, 4], {"max_drop": 1}, (0, "holds", False), "Nothing was gained"),
        ([0, 60], {"speedup": 3}, (2, "fails", False), "--stage 1 --to model.onnx"),
        # The test samples judge the pick, and do not change it.
        ([0, 0.2], {"max_drop": 1, "on_test": [0, 3]}, (2, "fails", False), "past the limit of 1 point"),
    ],
)
def test_what_the_verdict_says(finished, tmp_path, losses, given, expected, words):
    found = summary(write_curve(finished, tmp_path / "run", [2, 3.1], losses, **given).path)
    verdict = found["verdict"]
    assert (found["result_stage"], verdict["accuracy"], verdict["target_met"]) == expected
    assert words in "\n".join(verdict["lines"])


def test_a_result_that_gains_nothing_says_so(finished, tmp_path):
    folder = write_curve(finished, tmp_path / "run", [0.999], [0], speedup=2)
    same = folder.results()[1].model_copy(update={"params": folder.results()[0].params})
    folder.add(1, {}, result=same)
    folder.write_summary("finished")
    verdict = folder.summary().verdict
    assert verdict.headline.startswith("Nothing was gained") and not verdict.target_met


def test_a_users_own_task_has_its_own_units_and_is_served_from_python(finished, tmp_path, refused):
    architecture = replace(RunFiles(finished).run().architecture, source=None, whole_inputs=[[1, 8, 8]])
    record = {"task": OWN_TASK, "in_points": False, "metric": "score", "architecture": architecture}
    folder = write_curve(finished, tmp_path / "run", [2, 3], [0, 3], record=record, speedup=2)
    verdict = folder.summary().verdict
    assert "2.00× as fast in its dense part" in verdict.headline and "point" not in "".join(verdict.lines[:3])
    assert f"the limit of {folder.results()[0].val / 100:.3g}." in verdict.reason
    assert verdict.next_command == f"infoprune.load({str(folder.path)!r}, model=your_model), in Python"
    assert all(
        "infoprune.load" in refused(*words)
        for words in (["evaluate", folder.path], ["predict", folder.path, "x"])
    )
