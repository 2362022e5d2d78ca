"""Where concatenated channels end up, so that a dense layer's can be sliced out of its consumers."""

from dataclasses import dataclass

import torch
from torch import nn

from ..forward.copying import has_plain_weight
from .graph import Graph, Op

# Operations that treat each channel by itself and leave it in its place.
_PER_CHANNEL = {
    *("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "hardswish", "hardtanh"),
    *("sigmoid", "tanh", "dropout", "dropout2d", "clone", "contiguous"),
    *("avg_pool2d", "max_pool2d", "adaptive_avg_pool2d", "adaptive_max_pool2d", "mean"),
    *("flatten", "view", "reshape", "squeeze"),
}


@dataclass(frozen=True)
class Reader:
    """A BatchNorm, convolution or linear layer that reads a range of its input's channels."""

    op: Op
    channels: range

    @property
    def is_norm(self) -> bool:
        return self.op.name == "batch_norm"

    @property
    def width(self) -> int:
        return self.op.inputs[0].shape[1]


class UnsliceableError(Exception):
    """The channels reach an operation that they cannot be cut out of."""


def readers_of(model: nn.Module, graph: Graph, features: Op) -> list[Reader]:
    """Follow the channels that `features` puts out to every layer with weights for them."""
    readers = []
    count = features.shape[1]
    pending = [(features, 0)]
    while pending:
        source, start = pending.pop()
        if source is graph.output:
            raise UnsliceableError("its channels are part of the model's output")
        for op in dict.fromkeys(source.consumers):
            if 0 in op.shape:
                continue  # What is left of a removed layer reads nothing.
            if op.is_concatenation and op.shape[1] == sum(part.shape[1] for part in op.inputs):
                offset = 0
                for part in op.inputs:
                    if part is source:
                        pending.append((op, offset + start))
                    offset += part.shape[1]
            elif _has_channel_weights(model, graph, op) and source.shape[1] > count:
                readers.append(Reader(op, range(start, start + count)))
                if readers[-1].is_norm:
                    pending.append((op, start))
            elif op.name.rstrip("_") in _PER_CHANNEL and op.shape[:2] == source.shape[:2]:
                pending.append((op, start))
            else:
                raise UnsliceableError(
                    f"its channels cannot be cut out of {op.name} in {op.module or 'forward'}"
                )
    return readers


def _has_channel_weights(model: nn.Module, graph: Graph, op: Op) -> bool:
    module = model.get_submodule(op.module)
    if graph.calls[op.module] != 1 or len(op.inputs) != 1:
        return False
    return has_plain_weight(module) and (
        (op.name == "batch_norm" and isinstance(module, nn.modules.batchnorm._BatchNorm))
        or (op.name == "conv2d" and isinstance(module, nn.Conv2d) and module.groups == 1)
        or (op.name == "linear" and isinstance(module, nn.Linear) and len(op.shape) == 2)
    )


def channels_by_op(readers: list[Reader]) -> dict[Op, set[int]]:
    channels: dict[Op, set[int]] = {}
    for reader in readers:
        channels.setdefault(reader.op, set()).update(reader.channels)
    return channels


def sliced_cost(graph: Graph, op: Op, count: int) -> tuple[int, int]:
    """The MACs and parameters that `op` loses with `count` of its input channels."""
    width = op.inputs[0].shape[1]
    sliced = [name for name in op.parameters if op.name == "batch_norm" or name.endswith("weight")]
    return op.macs * count // width, sum(graph.sizes[name] for name in sliced) * count // width


def slice_inputs(module: nn.Module, width: int, dropped: set[int]) -> None:
    """Make `module` take only the input channels that are not dropped."""
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        names, axis, size = ["weight", "bias", "running_mean", "running_var"], 0, "num_features"
    else:
        names, axis, size = ["weight"], 1, "in_channels" if isinstance(module, nn.Conv2d) else "in_features"
    for name in names:
        drop_along(module, name, axis, dropped)
    setattr(module, size, width - len(dropped))


def drop_along(module: nn.Module, name: str, axis: int, dropped: set[int]) -> None:
    """Take these positions out of a module's parameter or buffer, if it has that one."""
    if (old := getattr(module, name)) is not None:
        kept = torch.tensor(
            [each for each in range(old.shape[axis]) if each not in dropped], device=old.device
        )
        new = old.detach().index_select(axis, kept)
        setattr(module, name, nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new)
