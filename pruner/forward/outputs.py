"""What a model's output is, and whether two outputs are the same."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ..errors import InputError
from .inputs import Inputs, call, cloned, tensors_in

_MAIN_NAMES = ("logits", "out", "output", "main")
_SIDE_NAMES = re.compile("aux|feat|embed|hidden|att|loss", re.IGNORECASE)


def main_output(output: Any) -> Tensor:
    """The answer among what a model returns. Named parts are chosen by name, others by coming first."""
    if isinstance(output, Tensor):
        return output
    if isinstance(logits := getattr(output, "logits", None), Tensor):
        return logits
    if parts := _named_parts(output):
        names = [name for name in _MAIN_NAMES if name in parts][:1]
        names = names or [name for name in parts if len(parts) == 1 or not _SIDE_NAMES.search(str(name))]
        if not names or (len(names) > 1 and not isinstance(output, tuple)):
            raise InputError(
                f"The model returns {', '.join(map(str, parts))}, and it is not clear which is the main "
                "output. Name that one logits, or return it alone."
            )
        return main_output(parts[names[0]])
    if (first := next(_floats_in(output), None)) is None:
        raise InputError(f"The model returns {type(output).__name__}, which holds no logits.")
    return first


def _floats_in(value: Any) -> Iterator[Tensor]:
    """Whole numbers, such as a predicted class, are no logits."""
    return (tensor for tensor in tensors_in(value) if tensor.is_floating_point())


def _named_parts(output: Any) -> dict[Any, Any]:
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = vars(output)
    elif hasattr(output, "_asdict"):
        output = output._asdict()
    items = output.items() if isinstance(output, Mapping) else ()
    return {name: value for name, value in items if list(_floats_in(value))}


def output_for(model: nn.Module, inputs: Inputs) -> Tensor:
    """The model gets a copy, since it may write into its input."""
    return main_output(call(model, cloned(inputs)))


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
