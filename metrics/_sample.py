"""Checks and layout shared by the estimators."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

Array = ArrayLike | Tensor

_NARROW = 256  # Up to this many features, float64 costs next to nothing.
_BLOCK_VALUES = {"cpu": 2**19, "cuda": 2**26}  # On the CPU, a block stays in the cache.


@dataclass(frozen=True)
class Sample:
    """Labelled features in which every class has at least two rows."""

    features: Tensor  # [rows, d]
    members: Tensor  # float64 [rows, classes], one-hot

    @property
    def counts(self) -> Tensor:
        return self.members.sum(0)

    def centred_blocks(self) -> Iterator[Tensor]:
        """Mean-free copies of a few columns at a time, so that the whole is never copied."""
        rows, width = self.features.shape
        exact = width <= _NARROW or self.features.dtype == torch.float64
        columns = max(_NARROW, _BLOCK_VALUES.get(self.features.device.type, 2**22) // rows)
        for block in self.features.split(columns, dim=1):
            block = block.to(torch.float64 if exact else torch.float32)
            block = block - block[0]  # Makes a constant column exactly zero; a rounded mean would not.
            yield block.sub_(block.mean(0))


def labelled_sample(features: Array, labels: Array) -> Sample:
    if not isinstance(features, Tensor):
        features = torch.from_numpy(np.require(features, requirements=["C", "W"]))
    labels = labels.cpu().numpy() if isinstance(labels, Tensor) else np.asarray(labels)
    if labels.ndim != 1 or features.ndim == 0 or len(features) != len(labels) or features.numel() == 0:
        raise ValueError(
            f"Expected one row of features per label, got shapes {tuple(features.shape)} and {labels.shape}."
        )
    features = features.detach().reshape(len(labels), -1)
    names, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    usable = counts >= 2
    if usable.sum() < 2:
        raise ValueError(f"Scoring needs two classes with at least two images each; found {usable.sum()}.")
    members = torch.from_numpy(classes[:, None] == np.flatnonzero(usable)).to(features.device)
    if not usable.all():
        warnings.warn(f"Classes with only one image are left out: {names[~usable].tolist()}", stacklevel=3)
        kept = members.any(1)
        features, members = features[kept], members[kept]
    return Sample(features, members.double())


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Keep autocast and TF32 away: a distance is a small difference of large products."""
    backend = torch.backends.cuda.matmul
    before = backend.fp32_precision if device.type == "cuda" else None
    try:
        if before is not None:
            backend.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        if before is not None:
            backend.fp32_precision = before


def finite(value: Tensor) -> float:
    number = float(value)
    if not math.isfinite(number):
        raise ValueError("The features hold NaN, infinite or overflowing values.")
    return number


def check_noise(noise_variance: float | None) -> None:
    if noise_variance is not None and not 0 < noise_variance < math.inf:
        raise ValueError(f"noise_variance must be positive and finite, got {noise_variance}.")
