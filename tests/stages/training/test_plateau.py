"""Stage 0 trains until validation stops improving."""

import numpy as np
import pytest
from harness import QUICK, VICTIM, differences, finish, flags, start, wait

from infoprune.runs.reader import RunFiles
from infoprune.stages import run
from infoprune.stages.training import loop

pytestmark = pytest.mark.filterwarnings("ignore:The model's accuracy")
OPEN = QUICK | {"model": VICTIM, "train_epochs": None, "remove": 1, "batch_size": 64}
PER_EPOCH, USUAL = 5, 150


@pytest.mark.parametrize(("best_epoch", "falls_at", "steps"), [(1, 55, USUAL), (16, 130, 195)])
def test_the_rate_is_held_while_validation_improves(
    tmp_path, digits, monkeypatch, best_epoch, falls_at, steps
):
    validate = loop.Loop._validate

    def scripted(self, model):
        found, step = validate(self, model), len(self.history.losses)
        self.history.accuracies[step] = min(step, best_epoch * PER_EPOCH)
        return found

    monkeypatch.setattr(loop.Loop, "_validate", scripted)
    folder = RunFiles(run(data=digits, out=tmp_path, stop_after="score", **OPEN))
    rates = np.array([row.lr for row in folder.log(0)])
    assert len(rates) == steps == PER_EPOCH * folder.results()[0].epochs
    assert np.ptp(rates[8 : falls_at + 1]) == 0 and rates[8] == pytest.approx(0.02, rel=0.01)
    np.testing.assert_allclose(rates[falls_at:], np.linspace(rates[8], 0, steps - falls_at, False), rtol=1e-3)


def test_it_resumes_exactly_while_the_rate_is_held_and_while_it_falls(tmp_path, digits):
    words = ["run", *flags(data=digits, checkpoint_steps=20, **OPEN)]
    finish([*words, "--out", tmp_path / "whole"])
    for steps in (45, 100):
        assert wait(start([*words, "--out", tmp_path / "run"], HARM=f"SIGKILL 0:training {steps} any"))[0]
    finish(["resume", tmp_path / "run"])
    assert not differences(tmp_path / "run", tmp_path / "whole")
