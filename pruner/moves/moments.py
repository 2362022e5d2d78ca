"""Means and covariances of what layers read and write, from which a cut is repaired in closed form."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from ..forward.inputs import Inputs, first_tensor
from ..forward.modes import measuring
from ..forward.outputs import output_for
from ..forward.padding import mask_of, real_rows
from ..structure.graph import Graph, Op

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
        sums[probe].addmm_(rows.T, rows)

    with measuring(model), ExitStack() as hooks:
        for probe in dict.fromkeys(probes):
            layer, weight = model.get_submodule(probe.layer), model.get_parameter(f"{probe.layer}.weight")
            side = weight.shape[probe.side == "input"] + 1
            sums[probe] = weight.new_zeros(side, side)
            hooks.enter_context(layer.register_forward_hook(partial(add, probe)))
        for inputs in batches:
            samples, mask = len(first_tensor(inputs)), mask_of(inputs)
            output_for(model, inputs)
    return {probe: Moments(each) for probe, each in sums.items()}


def norm_after(model: nn.Module, graph: Graph, op: Op) -> nn.modules.batchnorm._BatchNorm | None:
    """The BatchNorm that alone reads a layer's output, channel for channel."""
    if [each.name for each in op.consumers] != ["batch_norm"] or (op.name == "linear" and len(op.shape) > 2):
        return None
    path = op.consumers[0].module
    norm = model.get_submodule(path)
    tracks = isinstance(norm, nn.modules.batchnorm._BatchNorm) and norm.running_var is not None
    return norm if tracks and graph.calls[path] == 1 else None  # type: ignore[return-value]


def output_scales(model: nn.Module, graph: Graph, op: Op) -> Tensor:
    """How much each of a layer's outputs counts, once a BatchNorm after it has scaled them."""
    weight, norm = model.get_parameter(f"{op.module}.weight"), norm_after(model, graph, op)
    if norm is None or norm.running_var is None:
        return weight.new_ones(len(weight), dtype=torch.float64)
    scales = (norm.running_var.double() + norm.eps).rsqrt() * (
        norm.weight.detach().abs() if norm.affine else 1
    )
    return scales.clamp(min=1e-3 * float(scales.median()) + 1e-12)
