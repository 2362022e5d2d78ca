"""Pairwise distances from Gram products."""

import torch
from torch import Tensor

from ._sample import Sample, finite, full_precision

_CPU_BAND = 48  # Narrow bands skip most of the upper triangle, and this width suits BLAS kernels.


def squared_distances(sample: Sample) -> Tensor:
    """Squared Euclidean distances between all rows, as float64 [rows, rows]."""
    rows, device = len(sample.features), sample.features.device
    band = _CPU_BAND if device.type == "cpu" else rows
    gram = torch.zeros(rows, rows, dtype=torch.float64, device=device)
    with full_precision(device):
        for block in sample.centred_blocks():
            for start in range(0, rows, band):
                gram[start:, start : start + band] += block[start:] @ block[start : start + band].T
    gram = gram.tril() + gram.tril(-1).T
    norms = gram.diagonal()
    finite(norms.sum())
    return (norms[:, None] + norms - 2 * gram).clamp_(min=0)
