import numpy as np
import pytest
import torch
from harness import differences, finish, start, summary, victim_run, wait

import infoprune

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("score", ["energy", "fisher", "shannon"])
def test_scores_match_the_cpus(finished, score):
    labels = torch.arange(4).repeat(20)
    rounds, model = (
        [(torch.randn(80, 1, 8, 8) + labels[:, None, None, None], labels)],
        infoprune.load(finished, 0),
    )
    expected = infoprune.score_units(model, rounds, score)
    np.testing.assert_allclose(infoprune.score_units(model.cuda(), rounds, score), expected, rtol=0.01)


@pytest.mark.parametrize(("workers", "precision"), [(1, "auto"), (1, "fp16"), (2, "auto")])
def test_a_killed_run_resumes_exactly(digits, tmp_path, workers, precision):
    if torch.cuda.device_count() < workers:
        pytest.skip(f"needs {workers} GPUs")
    broken, unbroken = (
        victim_run(digits, tmp_path / name, device="cuda", nproc=workers, precision=precision)
        for name in "ab"
    )
    assert wait(start(broken, HARM="SIGKILL recover 120 0"))[0] != 0
    finish(broken)
    finish(unbroken)
    assert differences(tmp_path / "a", tmp_path / "b") == []


def test_the_refit(trained, tmp_path):
    out = infoprune.stages.run(out=tmp_path / "run", remove=2, **trained | {"device": "cuda", "epochs": 0})
    assert summary(out)["stages"][1]["test_top1"] > 60
