"""What a user's batch holds: the model's inputs, one sample's share of them, and perhaps class labels."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from infoprune.errors import InputError
from infoprune.forward.inputs import tensors_in

from ..data.formats.tensors import LABEL_KEYS

_TARGET_KEYS = (*LABEL_KEYS, "targets", "start_positions", "end_positions")


def usual_inputs(model: nn.Module, batch: Any) -> Any:
    """A tuple's first item, or what of a dict the model takes, less its labels."""
    parameters = list(inspect.signature(type(model).forward).parameters.values())[1:]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    given = batch[0] if isinstance(batch, (tuple, list)) else batch
    if isinstance(given, Mapping):
        rest = {key: each for key, each in given.items() if key not in _TARGET_KEYS}
        tensors = {key: each for key, each in rest.items() if list(tensors_in(each))}
        taken = {each.name: rest[each.name] for each in named if each.name in rest}
        return taken or (next(iter(tensors.values())) if len(tensors) == 1 and named else tensors)
    if isinstance(given, (tuple, list)):  # Several arguments, or one list of images.
        return tuple(given) if sum(each.default is each.empty for each in named) > 1 else list(given)
    return given


def class_labels(batch: Any) -> Tensor | None:
    """One whole number for each sample, if the batch has that as its label."""
    if isinstance(batch, Mapping):
        labels = next((batch[key] for key in LABEL_KEYS if key in batch), None)
    else:
        labels = batch[-1] if isinstance(batch, (tuple, list)) and len(batch) > 1 else None
    return (
        labels if isinstance(labels, Tensor) and labels.ndim == 1 and not labels.is_floating_point() else None
    )


def samples_in(inputs: Any) -> list[Any]:
    """Each as a batch of one. A list holds one item for each sample, and a tensor one row."""

    def sizes(value: Any) -> list[int]:
        if isinstance(value, (tuple, Mapping)):
            return [
                n for each in (value.values() if isinstance(value, Mapping) else value) for n in sizes(each)
            ]
        return [len(value)] if isinstance(value, list) or (isinstance(value, Tensor) and value.ndim) else []

    def sample(value: Any, row: int) -> Any:
        if isinstance(value, Mapping):
            return {key: sample(each, row) for key, each in value.items()}
        if isinstance(value, tuple):
            return tuple(sample(each, row) for each in value)
        value = value.as_subclass(Tensor) if isinstance(value, Tensor) else value
        return value[row : row + 1] if sizes(value) else value

    if len(counts := {*sizes(inputs)}) != 1 or not list(tensors_in(inputs)):
        raise InputError(
            "Each of the model's inputs must be a tensor with a row for each sample, or a list with an item "
            f"for each. In one batch, their lengths are {sizes(inputs)}. Give the Task inputs=."
        )
    return [sample(inputs, row) for row in range(counts.pop())]


def is_stacked(inputs: Any) -> bool:
    """Whether the inputs are a tensor, or a tuple or dict of them."""
    parts = (
        inputs.values() if isinstance(inputs, Mapping) else inputs if isinstance(inputs, tuple) else [inputs]
    )
    return all(isinstance(each, Tensor) and each.ndim for each in parts)
