"""Real data and published checkpoints. Set INFOPRUNE_CIFAR and INFOPRUNE_CHECKPOINTS to their folders."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import spearmanr

from infoprune import score_units
from infoprune.stages.config.parsing import make_config
from infoprune.stages.setup.assembly import assemble
from infoprune.stages.workers.group import Workers, pick_device

DATA, CHECKPOINTS = os.environ.get("INFOPRUNE_CIFAR"), os.environ.get("INFOPRUNE_CHECKPOINTS")
pytestmark = pytest.mark.skipif(
    not (DATA and CHECKPOINTS), reason="INFOPRUNE_CIFAR or INFOPRUNE_CHECKPOINTS is not set"
)


def weights(model):
    return next(Path(CHECKPOINTS).glob(f"{model}-*.th"))


@pytest.mark.parametrize(("model", "published"), [("resnet20", 91.73), ("resnet56", 93.39)])
def test_published_accuracy(cli, model, published):
    words = ["--model", model, "--weights", weights(model), "--data", DATA, "--device", "cpu"]
    assert json.loads(cli("evaluate", *words, "--json").out)["top1"] == published


def test_estimators_tell_units_apart_and_rank_them_alike_on_disjoint_samples(tmp_path):
    config = make_config({"model": "resnet56", "weights": weights("resnet56"), "data": DATA, "out": tmp_path})
    *_, method = assemble(config, {}, Workers(pick_device("cpu")))
    feed = method.score.feed
    by_class = np.stack([np.flatnonzero(feed.labels == label)[:40] for label in range(10)])
    first, second = (feed.batch(half.ravel()) for half in np.split(by_class, 2, axis=1))
    shuffled = first[0], np.random.default_rng(0).permutation(first[1])
    for score in ("energy", "fisher", "shannon"):
        one, other, noise = score_units(method.original, [first, second, shuffled], score)
        print(score, one.min(), one.max(), spearmanr(one, other).statistic, np.abs(noise).max())
        assert one.max() > 10 * one.min() and len(set(one)) == 27
        assert spearmanr(one, other).statistic >= 0.9
        assert np.abs(noise).max() < 0.05 * one.max()
