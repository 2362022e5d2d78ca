"""Mutual information from pairwise distances (Kolchinsky and Tracey, 2017)."""

import math

from ._distances import squared_distances
from ._sample import Array, check_noise, finite, labelled_sample


def mutual_information(features: Array, labels: Array, *, noise_variance: float | None = None) -> float:
    """`mean_i log(p(Ti | yi) / Σc p(c) p(Ti | c))` in nats, at most the entropy of the labels.

    `p(Ti | c)` is the mean of `exp(−‖Ti − Tj‖² / 2σ²)` over the images j ≠ i of class c.

    Args:
        features: One row per image; further axes are flattened.
        labels: One label per row.
        noise_variance: `σ²`. By default a quarter of the median squared distance.
    """
    check_noise(noise_variance)
    sample = labelled_sample(features, labels)
    distances = squared_distances(sample)
    if noise_variance is None:
        apart = distances[distances > 1e-12 * distances.max()]
        if not len(apart):
            return 0.0
        noise_variance = float(apart.median()) / 4
    exponents = (distances / (-2 * noise_variance)).fill_diagonal_(-math.inf)
    # Each row's scale cancels in the ratio; the floor keeps an outlier's logarithm finite.
    kernel = (exponents - exponents.amax(1, keepdim=True)).clamp_(min=-50).exp_().fill_diagonal_(0)
    densities = kernel @ sample.members / (sample.counts - sample.members)
    own = (densities * sample.members).sum(1)
    overall = densities @ (sample.counts / len(distances))
    return finite((own / overall).log().mean())
