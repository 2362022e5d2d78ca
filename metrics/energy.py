"""Energy distance between classes (Székely and Rizzo)."""

import math
from typing import Literal

import torch

from ._distances import squared_distances
from ._sample import Array, finite, labelled_sample


def energy_distance(
    features: Array, labels: Array, *, biased: bool = False, pairs: Literal["mean", "largest"] = "mean"
) -> float:
    """`2 E‖Ta − Tb‖ − E‖Ta − Ta′‖ − E‖Tb − Tb′‖` between classes a and b, divided by `√d`.

    Args:
        features: One row per image; further axes are flattened to `d` values.
        labels: One label per row.
        biased: Also count each image's zero distance to itself, which inflates small classes.
        pairs: `"mean"` averages over all pairs of classes. `"largest"` takes the maximum over
            pairs with the largest class (the first in sorted order, if several tie).
    """
    if pairs not in ("mean", "largest"):
        raise ValueError(f"pairs must be 'mean' or 'largest', got {pairs!r}.")
    sample = labelled_sample(features, labels)
    counts = sample.counts
    pair_counts = counts[:, None] * counts - (0 if biased else counts.diag())
    means = sample.members.T @ squared_distances(sample).sqrt() @ sample.members / pair_counts
    within = means.diagonal()
    energy = 2 * means - within[:, None] - within
    others = ~torch.eye(len(counts), dtype=torch.bool, device=counts.device)
    largest = counts.argmax()
    value = energy[others].mean() if pairs == "mean" else energy[largest][others[largest]].max()
    return finite(value) / math.sqrt(sample.features.shape[1])


def published_energy_distance(features: Array, labels: Array) -> float:
    """The form that Soltani et al. use."""
    return energy_distance(features, labels, biased=True, pairs="largest")
