"""What a model's output is, and whether two outputs are the same."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..runs.records import EVERY_OUTPUT
from .inputs import Inputs, as_container, call, cloned, tensors_in

_MAIN_NAMES = ("logits", "out", "output", "main")
_SELECTION = "_infoprune_output"
_SIDE_NAMES = re.compile("aux|feat|embed|hidden|att|loss", re.IGNORECASE)


class Outputs(dict[str, Tensor]):
    """Several tensors that all count, by name. Each has a row per sample."""


as_container(Outputs)


def select_output(model: nn.Module, part: str | None, is_logits: bool = True) -> None:
    """Say for a model and its copies which part of what it returns counts, and whether that is logits.

    `part` is a name, a number from 1, several names with commas, `EVERY_OUTPUT`, or None for the main output.
    """
    vars(model)[_SELECTION] = part, is_logits


def selected_part(model: nn.Module) -> str | None:
    return vars(model).get(_SELECTION, (None, True))[0]


def gives_logits(model: nn.Module) -> bool:
    return vars(model).get(_SELECTION, (None, True))[1]


def selected_output(model: nn.Module, output: Any) -> Tensor | Outputs:
    """What counts of the `output` that `model` has returned."""
    if (part := selected_part(model)) is None:
        return main_output(output)
    flat = flat_outputs(output)
    if part == EVERY_OUTPUT:
        return Outputs(flat) if len(flat) > 1 else main_output(output)
    if "," in part and flat.keys() >= {*part.split(",")}:
        return Outputs({name: flat[name] for name in part.split(",")})
    parts = _parts(output)
    parts |= {str(number): each for number, each in enumerate(parts.values(), 1)}
    parts = flat | parts
    if part not in parts:
        raise InputError(f"--main-output must be one of {', '.join(map(str, parts))}, not {part}.")
    return main_output(parts[part])


def flat_outputs(output: Any, prefix: str = "") -> dict[str, Tensor]:
    """Each tensor of floats that is no scalar, however it is nested, under its name in an export."""
    if isinstance(output, Tensor):
        return {prefix or "output": output} if output.ndim and output.is_floating_point() else {}
    parts = _named_parts(output)
    if not parts and isinstance(output, (tuple, list)):
        parts, prefix = dict(enumerate(output, 1)), prefix or "output"
    return {
        name: tensor
        for key, part in parts.items()
        for name, tensor in flat_outputs(part, f"{prefix}_{key}" if prefix else str(key)).items()
    }


def _parts(output: Any) -> dict[Any, Any]:
    listed = output if isinstance(output, (tuple, list)) else [output]
    return _named_parts(output) or {f"output_{number}": each for number, each in enumerate(listed, 1)}


def joined(output: Tensor | Outputs) -> Tensor:
    """Several outputs as one row per sample, to compare or score them together."""
    if isinstance(output, Tensor):
        return output
    return torch.cat([each.reshape(len(each), -1) for each in output.values()], 1)


def is_by_position(output: Any) -> bool:
    """Whether only its coming first makes the main output that."""
    return isinstance(output, (tuple, list)) and not _named_parts(output).keys() & {*_MAIN_NAMES}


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
                "output. Name that one with --main-output, or return it alone."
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
    return joined(selected_output(model, call(model, cloned(inputs))))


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
