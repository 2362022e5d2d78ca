"""Rounding weights so that their errors cancel, after SQuant (Guo et al., 2022)."""

import numpy as np

LARGEST = 64  # Of a 7-bit weight, as ONNX Runtime's quantiser has it.


def balanced(weight: np.ndarray) -> np.ndarray:
    """A convolution's weights on their int8 grid, with errors that add up to nearly nothing.

    Neighbouring pixels are alike, and activations mostly positive. So what harms an output is less each
    weight's own error than their sum over a kernel, and over all of the channel's kernels.
    """
    kernels = weight.reshape(*weight.shape[:2], -1).astype(np.float64)
    steps = np.abs(kernels).max((1, 2), keepdims=True).clip(min=1e-30) / LARGEST
    exact = kernels / steps
    sums = _rounded_to_total(exact.sum(2), exact.sum((1, 2)).round())
    return (
        (_rounded_to_total(exact, sums).clip(-LARGEST, LARGEST) * steps)
        .reshape(weight.shape)
        .astype(weight.dtype)
    )


def _rounded_to_total(values: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Along the last axis, those with the largest remainders are rounded up."""
    floors = np.floor(values)
    ranks = np.argsort(floors - values, kind="stable").argsort()
    return floors + (ranks < (totals - floors.sum(-1))[..., None])
