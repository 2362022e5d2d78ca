"""Factoring: two thinner layers for one."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import InputError
from ..forward.copying import copied
from ..forward.inputs import varied_pair
from ..forward.modes import measuring
from ..forward.outputs import output_for
from ..structure.coupling import MOST_CHANNELS
from ..structure.graph import Op, ancestors
from ..structure.layers import CONVOLUTIONS, Layer, Weighted, by_module
from ..structure.placeholders import replace_module
from ..structure.surgery import mark_as_cut
from .moments import Probe, output_scales
from .move import Effect, Move, Trial, Work, aligned_levels, failures

_SHARES = np.array([0.75, 0.6, 0.45, 0.3, 0.15])  # Of the layer's weights.


class Factored(nn.Sequential):
    """A layer with fewer outputs, and one that spreads them out again."""


def widens(layer: Layer) -> bool:
    """Then its output follows from its input, whose moments cost far less."""
    return not layer.kernel and layer.outputs > layer.inputs


class Rank(Move):
    """A level is the number of channels between the two layers."""

    @classmethod
    def work(cls, units: int, layers: Sequence[Layer]) -> Work:
        return Work(
            0.85 * len(layers), [each.inputs if widens(each) else each.outputs for each in layers], 14
        )

    @cached_property
    def ops(self) -> dict[str, list[Op]]:
        """Each layer's calls."""
        live, calls = ancestors(self.structure.graph.output), by_module(self.layers)
        return {name: ops for name, ops in calls.items() if self.layers[ops[0]].groups == 1 and live & {*ops}}

    @cached_property
    def _spectra(self) -> dict[str, tuple[Tensor, Tensor]]:
        return {}

    def candidates(self) -> dict[str, str | None]:
        residual = (each for each in self.structure.branches.values() if not each.is_dense)
        shortcuts = {op for each in residual for op in ancestors(each.shortcut) - ancestors(each.features)}
        reasons = {name: self._obstacle(name, shortcuts >= {*ops}) for name, ops in self.ops.items()}
        return reasons | failures([name for name, reason in reasons.items() if not reason], self._check)

    def _obstacle(self, name: str, is_shortcut: bool) -> str | None:
        ops, parent = self.ops[name], self.model.get_submodule(name.rpartition(".")[0])
        if name == self.structure.graph.head or is_shortcut:
            return "it is a shortcut" if is_shortcut else "it is the head"
        if isinstance(parent, Factored):
            return "it is a factor already"
        if any(each.macs and each not in ops for each in self.structure.graph.ops if each.module == name):
            return "it holds more than one product"
        if self.layers[ops[0]].outputs > MOST_CHANNELS:
            return f"it has more than {MOST_CHANNELS:,} outputs"
        return None if self.levels(name) else "it is too small"

    def levels(self, name: str) -> list[int]:
        layer = self.layers[self.ops[name][0]]
        # At this rank, the pair would cost the same.
        even = layer.params // (layer.params // layer.outputs + layer.outputs)
        return aligned_levels(even, list(_SHARES * even))

    def full_level(self, name: str) -> int:
        return self.layers[self.ops[name][0]].outputs

    def effect(self, name: str, level: int) -> Effect:
        effect = Effect()
        for op in self.ops[name]:
            layer, ones = self.layers[op], (1,) * len(self.layers[op].kernel)
            effect[op] = replace(layer, outputs=level), replace(layer, inputs=level, kernel=ones, stride=ones)
        return effect

    def probes(self, name: str) -> list[Probe]:
        is_plain = type(self.model.get_submodule(name)) is nn.Linear
        return [Probe(name, "input" if is_plain and widens(self.layers[self.ops[name][0]]) else "output")]

    def errors(self, name: str) -> np.ndarray:
        variances = self._spectrum(name)[0]
        return np.array([float(variances[level:].sum()) for level in self.levels(name)])

    @contextmanager
    def tried(self, name: str, level: int) -> Iterator[Trial]:
        down, up, mean = self._projection(name, level)

        def project(layer: nn.Module, _args: object, output: Tensor) -> Tensor:
            axis = -1 if isinstance(layer, nn.Linear) else 1
            return ((output.movedim(axis, -1) - mean) @ down.T @ up.T + mean).movedim(-1, axis)

        with self.model.get_submodule(name).register_forward_hook(project):
            yield Trial(self.model)

    def apply(self, changes: Mapping[str, int]) -> nn.Module:
        if unknown := [name for name in changes if name not in self.ops]:
            raise InputError(f"The model has no layer {unknown[0]} to factor.")
        model, renamed = copied(self.model), {}
        for name, rank in changes.items():
            layer = model.get_submodule(name)
            assert isinstance(layer, Weighted)
            pair = _factored(layer, *self._projection(name, rank))
            replace_module(model, name, pair.train(layer.training))
            renamed[f"{name}.weight"] = {each for each, _ in pair.named_parameters(name)}
        mark_as_cut(model, self.structure.branches.values(), renamed)
        return model

    def _spectrum(self, name: str) -> tuple[Tensor, Tensor]:
        """The principal axes of the layer's scaled output: their variances, largest first, and themselves."""
        if name not in self._spectra:
            scales = output_scales(self.model, self.structure.graph, name)
            (probe,) = self.probes(name)
            covariance = self.moments[probe].covariance()
            if probe.side == "output":
                variances, axes = _principal(covariance * scales.outer(scales))
            else:
                variances, axes = _principal(covariance)
                weight = self.model.get_parameter(f"{name}.weight").detach() * scales[:, None]
                axes, spreads, _ = torch.linalg.svd(weight @ (axes * variances.sqrt()), full_matrices=False)
                variances = spreads.square()
            self._spectra[name] = variances, axes[:, : self.levels(name)[0]].clone()
        return self._spectra[name]

    def _output_mean(self, name: str) -> Tensor:
        (probe,), layer = self.probes(name), self.model.get_submodule(name)
        mean = self.moments[probe].mean.to(layer.get_parameter("weight"))
        return mean if probe.side == "output" else layer.forward(mean).detach()

    def _projection(self, name: str, rank: int) -> tuple[Tensor, Tensor, Tensor]:
        """From the layer's output down to `rank` channels and up again, about this mean."""
        weight = self.model.get_parameter(f"{name}.weight")
        if self.probes(name)[0] not in self.moments:
            axes = torch.randn(len(weight), rank, generator=torch.Generator().manual_seed(len(name)))
            axes = axes.to(weight) / len(weight) ** 0.5
            return axes.T, axes, weight.new_zeros(len(weight))
        scales = output_scales(self.model, self.structure.graph, name)[:, None]
        axes = self._spectrum(name)[1][:, :rank]
        return (axes * scales).T.to(weight), (axes / scales).to(weight), self._output_mean(name)

    def _check(self, names: Sequence[str]) -> None:
        model = self.apply({name: self.levels(name)[-1] for name in names})
        with measuring(model):
            output_for(model, varied_pair(self.example))


def _principal(covariance: Tensor) -> tuple[Tensor, Tensor]:
    variances, axes = torch.linalg.eigh(covariance)
    return variances.flip(0).clamp(min=0), axes.flip(1)


@torch.no_grad()
def _factored(layer: Weighted, down: Tensor, up: Tensor, mean: Tensor) -> Factored:
    """The layer itself becomes the first factor, so that it keeps its padding and whatever else it does."""
    rank, bias = len(down), 0 if layer.bias is None else layer.bias
    if isinstance(layer, nn.Linear):
        second: Weighted = nn.Linear(rank, len(up), device="meta")
        layer.out_features = rank
    else:
        second = CONVOLUTIONS[len(layer.kernel_size)](rank, len(up), 1, device="meta")
        layer.out_channels = rank
    second.weight = nn.Parameter(up.reshape(second.weight.shape).contiguous())
    second.bias = nn.Parameter(mean + up @ (down @ (bias - mean)))
    layer.weight, layer.bias = nn.Parameter(torch.tensordot(down, layer.weight, 1)), None
    return Factored(layer, second)
