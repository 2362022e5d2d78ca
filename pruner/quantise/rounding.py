"""The integers that stand for weights and activations."""

import math

import numpy as np

Range = tuple[float, float]
# Weights have 7 bits: with more, two products can overflow the 16 bits that x86 without VNNI sums them in.
LARGEST = 64
ROW_LEVELS = 127  # On each side of zero, for a row of a linear layer's input.
KNEE = 3.0  # A hard swish is zero below minus this, and passes all above it.


def grid(ends: Range) -> tuple[float, int]:
    """Give the step between a range's 256 levels, and the level that stands for zero."""
    step = (ends[1] - ends[0]) / 255
    return step, round(-ends[0] / step)


def with_knees(ends: Range) -> Range:
    """The range for a hard swish's input, with levels at its knees of −3 and 3, if it is narrow enough."""
    below = int(255 * KNEE / (KNEE + max(ends[1], 0)))
    return (-KNEE, KNEE * (255 - below) / below) if below else ends


def has_knees(ends: Range) -> bool:
    step, zero = grid(ends)
    return math.isclose(step * zero, KNEE)


def weight_steps(weight: np.ndarray) -> np.ndarray:
    """Give the step between the levels of each output channel."""
    return np.abs(weight).reshape(len(weight), -1).max(1).clip(min=1e-20) / LARGEST


def balanced(weight: np.ndarray) -> np.ndarray:
    """Round a convolution's weights so that their errors cancel, after SQuant (Guo et al., 2022).

    Neighbouring pixels are alike, and activations mostly positive. So what harms an output is less each
    weight's own error than their sum over a kernel, and over all of the channel's kernels.
    """
    kernels = weight.reshape(*weight.shape[:2], -1).astype(np.float64)
    steps = weight_steps(kernels)[:, None, None]
    exact = kernels / steps
    sums = _rounded_to_total(exact.sum(2), exact.sum((1, 2)).round())
    levels = _rounded_to_total(exact, sums).clip(-LARGEST, LARGEST)
    return (levels * steps).reshape(weight.shape).astype(weight.dtype)


def _rounded_to_total(values: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Along the last axis, those with the largest remainders are rounded up."""
    floors = np.floor(values)
    goes_up = np.arange(values.shape[-1]) < (totals - floors.sum(-1))[..., None]
    if values.shape[-1] > 1:
        np.put_along_axis(goes_up, np.argsort(floors - values, kind="stable"), goes_up.copy(), -1)
    return floors + goes_up
