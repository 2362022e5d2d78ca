"""The estimate, the pick and the interval, on simulated curves whose truth is known."""

import numpy as np
import pytest
from curves import simulated
from scipy import stats

from infoprune.runs.records import Result
from infoprune.stages.judge.change import paired_loss
from infoprune.stages.judge.curve import Curve
from infoprune.stages.judge.estimate import from_parts, from_samples
from infoprune.stages.judge.pick import Goal, pick

RISING = [0, 0.1, 0.3, 0.7, 1.3, 2.2, 4, 8]


def stages_at(speedups, **last):
    fixed = {"removed": [], "params": 1, "latency_ms": 1, "epochs": 1, "held": True}
    stages = [Result(stage=n, macs=100 - n, speedup=each, **fixed) for n, each in enumerate([1, *speedups])]
    return [*stages[:-1], stages[-1].model_copy(update=last)]


def test_the_interval_is_students():
    before, after = np.random.default_rng(0).normal(size=(2, 12))
    for candidates in (1, 5):
        expected = stats.ttest_rel(before, after).confidence_interval(1 - 0.05 / candidates)
        loss = paired_loss(before, after, 1, candidates)
        assert (loss.low, loss.high) == pytest.approx(expected)


@pytest.mark.parametrize("count", [30, 300, 1000])
@pytest.mark.parametrize("gains", [0, 0.02])
def test_a_loss_at_the_limit_is_seldom_said_to_hold(count, gains):
    """Where no answer can improve, as with no labels, few changes are seen and their spread misleads."""
    draws = np.random.default_rng(0).choice(
        [100.0, -100, 0], (600, count), p=[gains, gains + 0.01, 0.99 - 2 * gains]
    )
    words = [paired_loss(np.zeros(count), each, 100 / count).against(1) for each in draws]
    assert words.count("holds") < 0.05 * len(words) and words.count("fails") < 0.05 * len(words)


def test_the_interval_allows_for_picking_the_luckiest_stage():
    rng, wrong = np.random.default_rng(0), {1: 0, 10: 0}
    for _ in range(300):
        after = rng.normal(-1, 5, (10, 100))
        for candidates in wrong:
            wrong[candidates] += (
                paired_loss(np.zeros(100), after[after.mean(1).argmax()], 0, candidates).high < 1
            )
    assert wrong[10] <= 15 < 45 < wrong[1]


@pytest.mark.parametrize(
    "losses", [[0, -3, -3.5, 2, -1], [5, 5, 5], [0, 0, 70]], ids=["gains", "flat", "ruin"]
)
def test_enough_samples_overrule_the_curve(losses):
    assert from_samples(*simulated(losses, 50_000))[0] == pytest.approx(losses, abs=0.35)


def test_a_small_change_that_only_harms_is_not_smoothed_away():
    quality = np.tile(100.0 * (np.arange(1000) < 450), (2, 1))
    quality[1, :30] = 0
    assert from_samples(quality, quality)[0][0] > 2


def test_a_model_with_no_error_loses_what_is_measured():
    quality = 100.0 * (np.arange(200) >= np.array([0, 0, 1, 9])[:, None])
    assert from_samples(quality, quality)[0] == pytest.approx([0, 0.5, 4.5], abs=1e-6)


@pytest.mark.parametrize("unit", [1e-6, 1e4])
def test_a_metric_on_parts_is_steadied_by_the_outputs_in_any_units(unit):
    """The metric is the negated squared error of a regressor, to which each stage adds noise."""
    rng, true, errors, raw = np.random.default_rng(0), np.array([0.002, 0.005, 0.01, 0.03, 0.1]), [], []
    for _ in range(40):
        outputs = np.sqrt([0, *true])[:, None] * rng.normal(size=(6, 320))
        quality = -unit * np.square(outputs + rng.normal(size=320)).reshape(6, 16, 20).mean(2)
        errors.append(from_parts(quality, outputs[..., None] * unit)[0] / unit - true)
        raw.append((quality[0] - quality[1:]).mean(1) / unit - true)
    assert np.square(errors).mean(0)[:3].sum() < 0.5 * np.square(raw).mean(0)[:3].sum()
    assert abs(np.mean(errors)) < 0.004
    assert not np.any(from_parts(np.ones((3, 2)), np.ones((3, 5, 2)))[0])


@pytest.mark.parametrize(
    ("goal", "last", "expected"),
    [
        (Goal(max_drop=1), {}, 4),  # It is as fast as stage 3 but for noise, and loses less.
        (Goal(max_drop=0.2), {}, 1),
        (Goal(max_drop=0), {}, 0),
        (Goal(max_drop=9), {}, 5),
        (Goal(max_drop=9), {"failure": "A class is lost."}, 4),
        (Goal(amount=1.5), {}, 2),
        (Goal(amount=4), {}, 5),
        (Goal(amount=4, max_drop=1), {}, 4),
    ],
)
def test_the_pick(goal, last, expected):
    stages = stages_at([1.3, 2, 3.05, 3, 4.2], **last)
    assert pick(Curve(stages, [0, 0.1, 0.3, 0.9, 0.5, 3], [0] * 6), goal) == expected
