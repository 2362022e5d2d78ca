"""Fisher divergence between diagonal Gaussians."""

import torch
from torch import Tensor

from ._sample import Array, check_noise, finite, full_precision, labelled_sample

_NOISE_SHARE = 0.01


def fisher_divergence(features: Array, labels: Array, *, noise_variance: float | None = None) -> float:
    """`V [v (1/v − 1/V)² + (m − M)² / V²]`, averaged over features, and over classes by frequency.

    `m`, `v` are a feature's mean and variance within a class, and `M`, `V` overall. The value
    expected under shuffled labels is subtracted analytically, so row order does not matter.

    Args:
        features: One row per image; further axes are flattened.
        labels: One label per row.
        noise_variance: Added to `v` and `V`, so that nearly dead features do not rule the score.
            By default 1% of the features' mean variance.
    """
    check_noise(noise_variance)
    sample = labelled_sample(features, labels)
    rows, width = sample.features.shape
    moments = []
    with full_precision(sample.features.device):
        for block in sample.centred_blocks():
            averager = (sample.members / sample.counts).T.to(block.dtype)
            means = averager @ block
            squares = averager @ block.square_()
            moments.append((means, squares, block.square_().mean(0)))
        means, squares, fourth = (torch.cat(parts, dim=-1) for parts in zip(*moments, strict=True))
        counts = sample.counts.to(means.dtype)[:, None]
        overall = (counts * squares).sum(0) / (rows - 1)
    if finite(overall.sum()) == 0:
        return 0.0
    noise = noise_variance or _NOISE_SHARE * float(overall.mean())

    within = (squares - means.square()).clamp_(min=0) * (counts / (counts - 1))
    divergence = ((overall - within).square_() / (within + noise) + means.square()) / (overall + noise)
    sizes, size_of_class = counts.unique(return_inverse=True)
    bias = _shuffled_divergence(sizes[:, None], rows, overall, fourth, noise)
    per_class = divergence.sum(1, dtype=torch.float64) - bias.sum(1, dtype=torch.float64)[size_of_class[:, 0]]
    return finite((per_class * sample.counts).sum() / (rows * width))


def _shuffled_divergence(size: Tensor, rows: int, variance: Tensor, fourth: Tensor, noise: float) -> Tensor:
    """Each feature's expected divergence for a class of `size` rows drawn at random from all rows."""
    unsampled = 1 - size / rows
    noisy = variance + noise
    from_mean = unsampled * variance / (size * noisy)
    # The variance term is V/v + v/V − 2, so its mean needs E[1/v]. The class variance is taken as
    # Gamma-distributed with this scale; the root below is exact without noise, and right to second
    # order with it.
    spread = unsampled * (fourth - variance.square() * (size - 3) / (size - 1)).clamp_(min=0) / size
    scale = spread / variance.clamp(min=torch.finfo(variance.dtype).tiny)
    gap = 1 - scale / noisy
    from_variance = 2 / (gap + (gap.square() + 4 * (scale / noisy) * (noise / noisy)).sqrt_()) - 1
    return from_mean + from_variance
