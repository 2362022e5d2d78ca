from functools import partial
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from infoprune.metrics import energy_distance, fisher_divergence, mutual_information

every_estimator = pytest.mark.parametrize(
    "estimate", [energy_distance, fisher_divergence, mutual_information]
)
seeds = st.integers(0, 2**32 - 1)


def sample(seed=0, sizes=(25,) * 10, width=300):
    """Sparse and skewed, like activations."""
    chance = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(sizes)), sizes)
    centres = chance.normal(size=(len(sizes), width))
    return np.maximum(centres[labels] + chance.normal(size=(len(labels), width)), 0).astype(
        np.float32
    ), labels


def test_energy_by_hand():
    # Between: (4 + 6 + 3 + 5) / 4. Within: 1 and 2, halved when an image is paired with itself.
    features, labels = [[0], [1], [4], [6]], ["a", "a", "b", "b"]
    assert energy_distance(features, labels) == pytest.approx(2 * 4.5 - 1 - 2)
    assert energy_distance(features, labels, biased=True) == pytest.approx(2 * 4.5 - 0.5 - 1)


def test_energy_matches_dcor_in_both_forms():
    # Its first import compiles into a cache, and aborts if two processes do so at once. So one test does it.
    threads = torch.get_num_threads()
    import dcor

    torch.set_num_threads(threads)  # The import resets OpenMP's count for the process.
    for width in (1, 40, 9000):
        features, labels = sample(sizes=(20, 45, 30, 12), width=width)
        groups = [features[labels == label].astype(float) for label in range(4)]
        unbiased = [
            dcor.energy_distance(*pair, estimation_stat="u_statistic") for pair in combinations(groups, 2)
        ]
        published = max(dcor.energy_distance(groups[1], groups[other]) for other in (0, 2, 3))
        assert energy_distance(features, labels) == pytest.approx(np.mean(unbiased) / width**0.5, rel=1e-5)
        ours = energy_distance(features, labels, biased=True, pairs="largest")
        assert ours == pytest.approx(published / width**0.5, rel=1e-5)


def test_fisher_matches_the_closed_form_for_gaussians():
    shares, means = np.array([[0.25], [0.75]]), np.array([[0.0, 1.0], [2.0, 1.0]])
    variances = np.array([[1.0, 0.5], [2.0, 3.0]])
    labels = np.repeat([0, 1], [50_000, 150_000])
    features = np.random.default_rng(0).normal(means[labels], np.sqrt(variances[labels]))
    mean = (shares * means).sum(0)
    within, overall = variances + 0.3, (shares * (variances + (means - mean) ** 2)).sum(0) + 0.3
    terms = overall * (within * (1 / within - 1 / overall) ** 2 + (means - mean) ** 2 / overall**2)
    expected = (shares * terms).sum(0).mean()
    assert fisher_divergence(features, labels, noise_variance=0.3) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("gap", [0.5, 2.0, 8.0])
def test_mutual_information_matches_numerical_integration(gap):
    def weighted_log_ratio(x):
        own, other = stats.norm.pdf(x), stats.norm.pdf(x, gap)
        return own * np.log(2 * own / (own + other))

    labels = np.repeat([0, 1], 3000)
    features = np.tile(stats.norm.ppf((np.arange(3000) + 0.5) / 3000), 2) + gap * labels
    expected = integrate.quad(weighted_log_ratio, -10, 10)[0]
    assert mutual_information(features, labels, noise_variance=0.05) == pytest.approx(expected, abs=0.003)


@every_estimator
@given(seed=seeds)
def test_row_order_label_names_and_shifts_do_not_matter(estimate, seed):
    features, labels = sample(seed, sizes=(5, 9, 14))
    chance = np.random.default_rng(seed)
    order, expected = chance.permutation(len(labels)), pytest.approx(estimate(features, labels), rel=1e-4)
    assert estimate(features[order], labels[order]) == expected
    assert estimate(features, chance.permutation(["猫", "b", "10"])[labels]) == expected
    assert estimate(features + chance.normal(size=300).astype(np.float32), labels) == expected


@every_estimator
def test_a_mean_far_beyond_the_spread(estimate):
    features, labels = sample()
    assert estimate(features + 100 * features.std(), labels) == pytest.approx(
        estimate(features, labels), rel=1e-4
    )


@every_estimator
def test_tensors_and_feature_maps_give_the_same_even_under_autocast(estimate):
    features, labels = sample()
    maps = torch.from_numpy(features).view(-1, 3, 10, 10).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        assert estimate(maps, torch.from_numpy(labels)) == estimate(features, labels)


@every_estimator
def test_shuffled_labels_score_near_zero(estimate):
    features, labels = sample()
    shuffled = [estimate(features, np.random.default_rng(seed).permutation(labels)) for seed in range(5)]
    assert np.abs(shuffled).max() < 0.06 * estimate(features, labels)


@every_estimator
def test_constant_and_nearly_dead_features(estimate):
    features, labels = sample()
    assert estimate(np.full_like(features, 3.7), labels) == pytest.approx(0, abs=1e-9)
    dead = np.zeros((len(labels), 2), np.float32)
    dead[0, 0] = 1e-4
    assert estimate(np.hstack([features, dead]), labels) == pytest.approx(
        estimate(features, labels), rel=0.01
    )


@every_estimator
def test_a_class_of_one_is_left_out(estimate):
    features, labels = sample(sizes=(10, 10, 1))
    with pytest.warns(UserWarning, match=r"one image.*\[2\]"):
        assert estimate(features, labels) == estimate(features[:20], labels[:20])
    with pytest.raises(ValueError, match="two classes"):
        estimate(features[10:], labels[10:])


@every_estimator
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_non_finite_features_are_refused(estimate, bad):
    features, labels = sample()
    features[3, 4] = bad
    with pytest.raises(ValueError, match="NaN"):
        estimate(features, labels)


@pytest.mark.parametrize(
    "estimate", [partial(energy_distance, pairs="max"), partial(fisher_divergence, noise_variance=0)]
)
def test_bad_options_are_refused(estimate):
    with pytest.raises(ValueError, match="must be"):
        estimate(*sample())
