"""Means and covariances of what layers read and write, from which a cut is repaired in closed form."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ..forward.inputs import Inputs, first_tensor
from ..forward.kernels import FastLinear
from ..forward.modes import measuring
from ..forward.outputs import output_for
from ..forward.padding import mask_of, real_rows
from ..structure.graph import Graph
from ..structure.layers import Transposed

PLACES_PER_SAMPLE = 48  # Neighbouring pixels say much the same, so more add only time.


class Probe(NamedTuple):
    layer: str
    side: Literal["input", "output"]


@dataclass(frozen=True)
class Moments:
    sums: Tensor  # Of the outer products of the channels, with a constant 1 after the last.

    @property
    def rows(self) -> int:
        return int(self.sums[-1, -1])

    @property
    def mean(self) -> Tensor:
        return self.sums[-1, :-1].double() / self.rows

    def covariance(self, centred: bool = True) -> Tensor:
        products = self.sums[:-1, :-1].double() / self.rows
        return products - self.mean.outer(self.mean) if centred else products


def gather(model: nn.Module, probes: Sequence[Probe], batches: Iterable[Inputs]) -> dict[Probe, Moments]:
    if not probes:
        return {}
    sums, samples, mask = dict[Probe, Tensor](), 0, None

    def add(probe: Probe, layer: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
        values = args[0] if probe.side == "input" else output
        rows = real_rows(values if isinstance(layer, nn.Linear) else values.movedim(1, -1), mask).flatten(
            0, -2
        )
        chosen = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
        rows = nn.functional.pad(rows[chosen[: samples * PLACES_PER_SAMPLE]], (0, 1), value=1)
        sums[probe] += nn.functional.linear(rows.T, rows.T)  # In this form, `FastLinear` takes it.

    with measuring(model), ExitStack() as hooks:
        for probe in dict.fromkeys(probes):
            layer, weight = model.get_submodule(probe.layer), weight_of(model, probe.layer)
            side = weight.shape[probe.side == "input"] + 1
            sums[probe] = weight.new_zeros(side, side)
            hooks.enter_context(layer.register_forward_hook(partial(add, probe)))
        for inputs in batches:
            samples, mask = len(first_tensor(inputs)), mask_of(inputs)
            with FastLinear():
                output_for(model, inputs)
    return {probe: Moments(each) for probe, each in sums.items()}


def weight_of(model: nn.Module, path: str) -> Tensor:
    """A view of a layer's weight as `[outputs, inputs, ...]`."""
    weight = model.get_parameter(f"{path}.weight").detach()
    return weight.transpose(0, 1) if isinstance(model.get_submodule(path), Transposed) else weight


def norm_after(model: nn.Module, graph: Graph, path: str) -> str | None:
    """The BatchNorm, frozen or not, that alone reads a layer's outputs, channel for channel."""
    ops = [op for op in graph.ops if op.module == path and op.macs]
    after = [each for op in ops for each in op.consumers]
    if len({each.module for each in after}) != 1 or any(op.name == "linear" and op.shape[2:] for op in ops):
        return None
    variance = getattr(model.get_submodule(after[0].module), "running_var", None)
    is_alone = len(ops) == len(after) == graph.calls[after[0].module]
    fits = variance is not None and len(variance) == ops[0].shape[1]
    return after[0].module if fits and is_alone and after[0].name in ("batch_norm", "mul") else None


def output_scales(model: nn.Module, graph: Graph, path: str) -> Tensor:
    """How much each of a layer's outputs counts, once a BatchNorm after it has scaled them."""
    if (found := norm_after(model, graph, path)) is None:
        weight = weight_of(model, path)
        return weight.new_ones(len(weight), dtype=torch.float64)
    norm: Any = model.get_submodule(found)
    scales = (norm.running_var.double() + getattr(norm, "eps", 1e-5)).rsqrt()
    scales *= 1 if (gains := getattr(norm, "weight", None)) is None else gains.detach().abs()
    return scales.clamp(min=1e-3 * float(scales.median()) + 1e-12)
