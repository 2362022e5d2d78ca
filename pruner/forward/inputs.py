"""A model's inputs: a tensor, or a tuple or dict of tensors, each with one row per sample."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ..runs.records import Preprocessing, Signature
from .padding import MASK, Padded, mask_of, trimmed

Inputs = Any
_FREE_AXES = "_infoprune_free_axes"


def arguments(inputs: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A dict is passed by keyword, and a tuple by position."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return inputs if isinstance(inputs, tuple) else (inputs,), {}


def example_of(taken: Preprocessing | Signature, device: torch.device | None = None) -> Inputs:
    """One blank sample. A lone number is 1, since it may be a length."""
    if isinstance(taken, Preprocessing):
        return torch.zeros(1, *taken.shape, device=device)
    tensors = {
        each.name: torch.full((1, *each.shape), each.name == MASK or not each.shape, device=device).to(
            getattr(torch, each.dtype)
        )
        for each in taken.tensors
    }
    return formed(tensors, taken)


def formed(tensors: dict[str, Tensor], taken: Signature) -> Inputs:
    if taken.by_name:
        return Padded(tensors) if taken.max_length or taken.padded else tensors
    return tuple(tensors.values()) if len(tensors) > 1 else next(iter(tensors.values()))


def named(inputs: Inputs) -> dict[str, Tensor]:
    """Each tensor under the name that it has in an exported file."""
    if isinstance(inputs, Mapping):
        return dict(inputs)
    if isinstance(inputs, tuple):
        return {f"input_{number}": each for number, each in enumerate(inputs, 1)}
    return {"images" if inputs.ndim == 4 else "input": inputs}


def set_free_axes(model: nn.Module, taken: Preprocessing | Signature) -> None:
    """Say for a model and its copies along which axes an export must take any size."""
    if isinstance(taken, Signature) and any(each.free for each in taken.tensors):
        vars(model)[_FREE_AXES] = [each.free for each in taken.tensors]


def free_axes(model: nn.Module) -> list[tuple[int, ...]]:
    """For each input, beside the batch's axis. Empty if only that varies."""
    return vars(model).get(_FREE_AXES, [])


def fitted_to(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A batch cut off or filled up to this shape of a sample. Repeating the edge continues any padding."""
    for axis, size in enumerate(shape, 1):
        if size != tensor.shape[axis]:
            tensor = tensor.index_select(axis, torch.arange(size).clamp(max=tensor.shape[axis] - 1))
    return tensor


def call(model: nn.Module, inputs: Inputs) -> Any:
    args, kwargs = arguments(inputs)
    return model(*args, **kwargs)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    return pytree.tree_map_only(Tensor, function, value)


def as_container(kind: type) -> None:
    """Have pytree look inside this subclass of dict."""
    pytree.register_pytree_node(
        kind,
        lambda given: (list(given.values()), list(given)),
        lambda values, keys: kind(zip(keys, values, strict=True)),
    )


as_container(Padded)


def cloned(value: Any) -> Any:
    return map_tensors(Tensor.clone, value)


def first_tensor(value: Any) -> Tensor:
    return next(tensors_in(value))


def rows(inputs: Inputs, start: int, stop: int) -> Inputs:
    part = map_tensors(lambda tensor: tensor[start:stop], inputs)
    return trimmed(part) if isinstance(part, Padded) else part


def chunks(inputs: Inputs, size: int) -> list[Inputs]:
    return [rows(inputs, start, start + size) for start in range(0, len(first_tensor(inputs)), size)]


def in_layout(inputs: Inputs, layout: torch.memory_format) -> Inputs:
    """A copy. Unlike `contiguous`, this also fixes the ambiguous strides of one-channel images."""
    return map_tensors(lambda each: each.clone(memory_format=layout if each.ndim == 4 else None), inputs)


def varied_pair(example: Inputs) -> Inputs:
    """Two unlike samples, to check on another batch size what was recorded on the first."""

    def pair(tensor: Tensor) -> Tensor:
        noise = torch.randn(tensor[:1].shape, generator=torch.Generator().manual_seed(0))
        return torch.cat([tensor[:1], noise.to(tensor) if tensor.is_floating_point() else tensor[-1:]])

    both = map_tensors(pair, example)
    if (mask := mask_of(both)) is not None:  # Models take another path once there is padding.
        both[MASK][1, (int(mask[1].sum()) + 1) // 2 :] = 0
    return both
