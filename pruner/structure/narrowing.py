"""Slicing groups' channels out of every tensor and setting that counts them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import nn

from .channels import drop_along
from .coupling import Group
from .flow import NORMS
from .graph import Op, ancestors
from .layers import Layer, is_transposed

_COUNTS_SLICES = re.compile(r"(heads?|groups|^h)$")
_RESHAPES = {"view", "reshape", "unflatten", "split"}


class _Count(NamedTuple):
    """An axis of a module's tensor or, with no axis, a number that the module holds."""

    module: str
    name: str
    axis: int | None = None


def narrow(model: nn.Module, changes: Mapping[Group, list[int]], layers: dict[Op, Layer]) -> None:
    """Leave only these slices of each group, in place. All go at once, since groups may share an axis."""
    dropped = defaultdict[_Count, set[int]](set)
    for group, kept in changes.items():
        gone = set(range(group.slices)) - set(kept)
        for count, taker in _counts(model, group, layers):
            if (value := getattr(model.get_submodule(count.module), count.name, None)) is not None:
                size = value if count.axis is None else value.shape[count.axis]
                dropped[count].update(group.channels(gone, size, taker))
    for (path, name, axis), channels in dropped.items():
        module = model.get_submodule(path)
        if axis is None:
            setattr(module, name, getattr(module, name) - len(channels))
        else:
            drop_along(module, name, axis, channels)


def _counts(model: nn.Module, group: Group, layers: dict[Op, Layer]) -> Iterator[tuple[_Count, Op | None]]:
    for op in group.writers:
        axes = {"weight": int(is_transposed(op)), "bias": 0, "out_features": None, "out_channels": None}
        yield from ((_Count(op.module, *each), None) for each in axes.items())
    for op in group.readers:
        axes = {"weight": int(not is_transposed(op)), "in_features": None, "in_channels": None}
        yield from ((_Count(op.module, *each), op) for each in axes.items())
    for op in group.between:
        if op in layers:
            axes = {"weight": 0, "bias": 0, "in_channels": None, "out_channels": None, "groups": None}
            yield from ((_Count(op.module, *each), op) for each in axes.items())
        else:
            yield from ((each, op) for each in _counts_beside_layers(model, group, op))


def _counts_beside_layers(model: nn.Module, group: Group, op: Op) -> Iterator[_Count]:
    """Of norms, scales and position tables: whatever has an axis or a number as long as the channels."""
    sizes = {span.total for span in group.spans.get(op, ())} or group.sizes
    constants = (each for part in op.inputs if not part.from_input for each in ancestors(part))
    tensors = {name for each in (op, *constants) for name in each.parameters}
    buffers = model.get_submodule(op.module).named_buffers(op.module, recurse=False)
    tensors |= {name for name, buffer in buffers if buffer.ndim == 1}
    holders = {op.module} if op.name in _RESHAPES | NORMS else set()
    for path, _, name in (each.rpartition(".") for each in tensors):
        shape = getattr(model.get_submodule(path), name).shape
        # A size of one head is no count of heads, even where the two are equal.
        wanted = sizes if len(shape) == 1 or op in group.spans else {*sizes, group.slices}
        for axis in [axis for axis, size in enumerate(shape) if size in wanted][:1]:
            yield _Count(path, name, axis)
            holders.add(path)
    for path in holders:
        for name, value in vars(model.get_submodule(path)).items():
            if type(value) is int and (value in sizes or _counts_slices(group, op, name, value)):
                yield _Count(path, name)


def _counts_slices(group: Group, op: Op, name: str, value: int) -> bool:
    runs = group.runs(value, op) if _COUNTS_SLICES.search(name) else []
    return bool(runs) and all(len(run) % group.slices == 0 for run in runs)
