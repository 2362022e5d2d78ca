"""Pairwise distances from Gram products."""

from itertools import pairwise

import torch
from torch import Tensor

from ._sample import Sample, finite, full_precision

_CPU_BANDS = 4  # Multiplying only the upper triangle of 4 × 4 bands does 10/16 of the work.


def squared_distances(sample: Sample) -> Tensor:
    """Squared Euclidean distances between all rows, as float64 [rows, rows]."""
    rows, device = len(sample.features), sample.features.device
    bands = _CPU_BANDS if device.type == "cpu" else 1
    edges = [rows * band // bands for band in range(bands + 1)]
    gram = torch.zeros(rows, rows, dtype=torch.float64, device=device)
    with full_precision(device):
        for block in sample.centred_blocks():
            for start, end in pairwise(edges):
                gram[start:end, start:] += block[start:end] @ block[start:].T
    gram = gram.triu() + gram.triu(1).T
    norms = gram.diagonal()
    finite(norms.sum())
    return (norms[:, None] + norms - 2 * gram).clamp_(min=0)
