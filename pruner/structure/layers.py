"""Convolutions and linear layers: which operations are such, and the shape that their cost follows from."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import nn

from ..forward.copying import has_plain_weight
from .graph import Graph, Op

Weighted = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
Transposed = nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
# By the number of the kernel's axes.
CONVOLUTIONS: dict[int, Callable[..., Weighted]] = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


@dataclass(frozen=True)
class Layer:
    """A linear layer has no kernel."""

    inputs: int
    outputs: int
    extent: tuple[int, ...]  # Of the output for one sample, without its channels.
    kernel: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    groups: int = 1

    @property
    def params(self) -> int:
        return self.inputs * self.outputs * math.prod(self.kernel) // self.groups

    @property
    def macs(self) -> int:
        return self.params * math.prod(self.extent)

    @property
    def padding(self) -> tuple[int, ...]:
        """Windows that overlap keep the size; patches need none."""
        return tuple(
            (side - 1) // 2 * (side > step) for side, step in zip(self.kernel, self.stride, strict=True)
        )

    def input_shape(self, batch: int) -> tuple[int, ...]:
        if not self.kernel:
            return batch, math.prod(self.extent), self.inputs
        axes = zip(self.extent, self.stride, self.kernel, self.padding, strict=True)
        return batch, self.inputs, *((count - 1) * step + side - 2 * pad for count, step, side, pad in axes)

    def module(self) -> Weighted:
        if not self.kernel:
            return nn.Linear(self.inputs, self.outputs)
        kind = CONVOLUTIONS[len(self.kernel)]
        return kind(self.inputs, self.outputs, self.kernel, self.stride, self.padding, groups=self.groups)


def is_transposed(op: Op) -> bool:
    """Whether it is a transposed convolution, whose weight has the inputs on its first axis."""
    return op.name.startswith("conv_transpose")


def find_layers(model: nn.Module, graph: Graph, transposed: bool = False) -> dict[Op, Layer]:
    """The calls of layers that run on the input, with weights of their own. A shared head has several.

    Transposed convolutions come only on request, since their cost does not follow from a `Layer`.
    """
    names = ("linear", "conv1d", "conv2d", "conv3d")
    ops = [
        op for op in graph.ops if op.from_input and (op.name in names or (transposed and is_transposed(op)))
    ]
    layers, uses = {}, Counter((op.module, name) for op in ops for name in op.parameters)
    for op in ops:
        module = model.get_submodule(op.module)
        own = f"{op.module}.weight" in op.parameters and all(
            graph.uses[name] == uses[op.module, name] <= graph.calls[op.module] for name in op.parameters
        )
        if not isinstance(module, Weighted | Transposed) or not has_plain_weight(module) or not own:
            continue
        if isinstance(module, nn.Linear):
            layers[op] = Layer(module.in_features, module.out_features, (math.prod(op.shape[:-1]),))
        else:
            sizes = module.in_channels, module.out_channels, op.shape[2:]
            layers[op] = Layer(*sizes, module.kernel_size, module.stride, module.groups)
    return layers


def by_module(ops: Iterable[Op]) -> dict[str, list[Op]]:
    calls: dict[str, list[Op]] = {}
    for op in ops:
        calls.setdefault(op.module, []).append(op)
    return calls
