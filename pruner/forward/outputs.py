"""What a model's output is, and whether two outputs are the same."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..errors import InputError
from .inputs import Inputs, call, cloned, tensors_in


def logits_of(output: Any) -> Tensor:
    """The logits in a model's output: a tensor, an object or dict with `logits`, or a tuple's first."""
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    logits = next(tensors_in(output if named is None else named), None)
    if logits is None:
        raise InputError(f"The model returns {type(output).__name__}, which holds no logits.")
    return logits


def output_for(model: nn.Module, inputs: Inputs) -> Tensor:
    """The model gets a copy, since it may write into its input."""
    return logits_of(call(model, cloned(inputs)))


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference as a share of the largest expected value; infinite if incomparable."""
    if actual.shape != expected.shape:
        return float("inf")
    error = (actual - expected).abs().max() / expected.abs().max().clamp(min=1e-12)
    return float(error.nan_to_num(nan=float("inf")))


def agree(actual: Tensor, expected: Tensor) -> bool:
    """Whether two ways to compute an output differ by rounding only (TF32's, on a GPU)."""
    exact = expected.device.type == "cpu" and expected.element_size() >= 4
    return relative_error(actual, expected) <= (1e-3 if exact else 2e-2)
