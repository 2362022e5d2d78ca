"""Slicing a group's channels out of every tensor and setting that counts them."""

import re

import torch
from torch import nn

from .coupling import Group
from .graph import Op, ancestors
from .layers import Layer

_COUNTS_SLICES = re.compile(r"(heads?|groups|^h)$")
_RESHAPES = {"view", "reshape", "unflatten", "split"}


def narrow(model: nn.Module, group: Group, layers: dict[Op, Layer], kept: list[int]) -> None:
    """Leave only these slices, in place."""
    grouped = [op for op in group.between if op in layers]
    for op in (*group.writers, *grouped):
        module = model.get_submodule(op.module)
        for name in ("weight", "bias"):
            _slice(module, name, 0, group, kept)
        counts = ["out_features", "out_channels", *(("in_channels", "groups") if op in grouped else ())]
        _scale(module, counts, group, kept)
    for op in group.readers:
        module = model.get_submodule(op.module)
        _slice(module, "weight", 1, group, kept)
        _scale(module, ["in_features", "in_channels"], group, kept)

    # Norms, scales and position tables: whatever else has an axis or a number as long as the group.
    others = [op for op in group.between if op not in layers]
    constants = {
        each for op in others for part in op.inputs if not part.from_input for each in ancestors(part)
    }
    tensors = {name for op in (*others, *constants) for name in op.parameters}
    for path in {op.module for op in others}:
        buffers = model.get_submodule(path).named_buffers(path, recurse=False)
        tensors |= {name for name, buffer in buffers if buffer.ndim == 1 and len(buffer) in group.sizes}
    holders = {op.module for op in others if op.name in _RESHAPES}
    for path, _, name in (each.rpartition(".") for each in sorted(tensors)):
        module = model.get_submodule(path)
        # A size of one head is no count of heads, even where the two are equal.
        wanted = group.sizes if getattr(module, name).ndim == 1 else {*group.sizes, group.slices}
        for axis in [axis for axis, size in enumerate(getattr(module, name).shape) if size in wanted][:1]:
            _slice(module, name, axis, group, kept)
            holders.add(path)
    for module in map(model.get_submodule, holders):
        numbers = {name: value for name, value in vars(module).items() if type(value) is int}
        counts = [
            name
            for name, value in numbers.items()
            if value in group.sizes or (_COUNTS_SLICES.search(name) and value % group.slices == 0)
        ]
        _scale(module, counts, group, kept)


def _slice(module: nn.Module, name: str, axis: int, group: Group, kept: list[int]) -> None:
    if (old := getattr(module, name)) is None:
        return
    new = old.detach().index_select(
        axis, torch.tensor(group.channels(kept, old.shape[axis]), device=old.device)
    )
    setattr(module, name, nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new)


def _scale(module: nn.Module, names: list[str], group: Group, kept: list[int]) -> None:
    for name in names:
        if hasattr(module, name):
            setattr(module, name, getattr(module, name) * len(kept) // group.slices)
