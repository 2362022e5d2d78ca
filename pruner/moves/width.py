"""Narrowing: dropping channels, MLP neurons or attention heads."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import InputError
from ..forward.copying import copied, restored
from ..forward.inputs import varied_pair
from ..forward.modes import measuring
from ..forward.outputs import agree, output_for
from ..structure.coupling import Group, find_groups
from ..structure.graph import Graph, Op, ancestors
from ..structure.layers import Layer, Transposed, by_module, find_layers
from ..structure.narrowing import narrow
from ..structure.recording import UnrecordableError
from ..structure.surgery import mark_as_cut
from ..structure.training_pass import check_training, training_graph
from .elimination import Reading, elimination_errors, regularised
from .moments import Probe, norm_after, output_scales, weight_of
from .move import Effect, Move, Trial, Work, aligned_levels, failures

_SHARES = np.arange(1, 8) / 8
_THIN_LEVELS = (6, 4, 3, 2)  # For channels that are too few for the multiples that kernels like.
_MOST_READERS = 8  # That have a say in which channels go. Each costs a matrix inverse.

Changes = Mapping[str, list[int]]


class Width(Move):
    """A level is the number of a group's slices that stay. A plan lists them."""

    @classmethod
    def work(cls, units: int, layers: Sequence[Layer]) -> Work:
        return Work(units, [each.inputs for each in layers], 8)

    @cached_property
    def groups(self) -> dict[str, Group]:
        return find_groups(self.model, self.structure, self._all_layers, self._training)

    @cached_property
    def _training(self) -> Graph | None:
        return training_graph(self.model, self.structure.graph, self.example)

    @cached_property
    def _all_layers(self) -> dict[Op, Layer]:
        """With the transposed convolutions, and those that run only in training."""
        in_training = find_layers(self.model, self._training, True) if self._training else {}
        return find_layers(self.model, self.structure.graph, True) | in_training

    @cached_property
    def _in_eval(self) -> set[Op]:
        return set(self.structure.graph.ops)

    @cached_property
    def _parts(self) -> dict[str, np.ndarray]:
        return {}

    def candidates(self) -> dict[str, str | None]:
        """Tries every group, since only running the model shows whether its code follows a new width."""
        reasons = {
            name: group.reason or (None if self.levels(name) else "there are too few of them")
            for name, group in self.groups.items()
        }
        return reasons | failures([name for name, reason in reasons.items() if not reason], self._check)

    def levels(self, name: str) -> list[int]:
        group = self.groups[name]
        counts = aligned_levels(group.slices, list(_SHARES * group.slices), min(group.sizes) // group.slices)
        # Without these, a very thin model could meet a target only with smaller images, however they blur.
        counts = counts or [each for each in _THIN_LEVELS if each < group.slices == min(group.sizes)]
        # One slice of a grouped convolution would be a plain one, which ends the group.
        return [count for count in counts if count > any(op in self._all_layers for op in group.between)]

    def full_level(self, name: str) -> int:
        return self.groups[name].slices

    def effect(self, name: str, level: int) -> Effect:
        group, effect = self.groups[name], Effect()

        def left(count: int, taker: Op | None) -> int:
            return count - sum(map(len, group.runs(count, taker))) * (group.slices - level) // group.slices

        for op in filter(self._in_eval.__contains__, (*group.writers, *group.between, *group.readers)):
            if not (whole := self._all_layers.get(op)):
                count = group.spans[op][0].total if op in group.spans else group.slices
                effect[op] = left(count, op) / count
                continue
            inputs, outputs, groups = (left(each, op) for each in (whole.inputs, whole.outputs, whole.groups))
            if whole.groups == 1:
                inputs, groups = inputs if op in group.readers else whole.inputs, 1
                outputs = left(whole.outputs, None) if op in group.writers else whole.outputs
            layer = replace(whole, inputs=inputs, outputs=outputs, groups=groups)
            effect[op] = (layer,) if op in self.layers else layer.params / whole.params
        return effect

    def probes(self, name: str) -> list[Probe]:
        return [Probe(op.module, "input") for op in self.groups[name].readers if op in self._in_eval]

    def parts(self, name: str) -> np.ndarray:
        if name not in self._parts:
            group, live = self.groups[name], ancestors(self.structure.graph.output)
            readers = [op for op in group.readers if op in live]
            # An excitation, which reads only the channels' means, has no say beside those that read them all.
            readers = [op for op in readers if math.prod(self._all_layers[op].extent) > 1] or readers
            calls = list(by_module(readers).values())[:_MOST_READERS]
            self._parts[name] = elimination_errors(
                [self._reading(group, op) for op, *_ in calls], group.slices
            )
        return self._parts[name]

    def errors(self, name: str) -> np.ndarray:
        return np.sort(self.parts(name))[[-level - 1 for level in self.levels(name)]]

    def change(self, name: str, level: int) -> list[int]:
        if not self.moments:
            return list(range(level))
        return sorted(np.argsort(self.parts(name), kind="stable")[-level:].tolist())

    @contextmanager
    def tried(self, name: str, level: int) -> Iterator[Trial]:
        paths = set(by_module(self.groups[name].readers))
        paths.update(filter(None, [norm_after(self.model, self.structure.graph, path) for path in paths]))
        with restored(map(self.model.get_submodule, paths)):
            self._fold(self.model, {name: self.change(name, level)})
            yield Trial(self.model)

    def apply(self, changes: Changes) -> nn.Module:
        if unknown := [name for name in changes if name not in self.groups]:
            raise InputError(f"The model has no inner channels at {unknown[0]}.")
        model = copied(self.model)
        self._fold(model, changes)
        narrow(model, {self.groups[name]: kept for name, kept in changes.items()}, self._all_layers)
        mark_as_cut(model, self.structure.branches.values())
        return model

    def _reading(self, group: Group, op: Op) -> Reading:
        """Scaled so that errors are shares of the layer's output, which makes the readers comparable."""
        weight, covariance = weight_of(self.model, op.module).double(), self._covariance(op.module)
        taps = weight.reshape(
            *weight.shape[:2], -1
        ).mT  # Each tap of a kernel counts as an output of its own.
        rows = (taps * output_scales(self.model, self.structure.graph, op.module)[:, None, None]).flatten(
            0, 1
        )
        rows /= ((rows @ covariance) * rows).sum().sqrt() + 1e-30
        own = group.channels(range(group.slices), len(covariance), op)
        return Reading(rows[:, own], torch.linalg.inv(covariance)[own][:, own])

    def _shifter(self, model: nn.Module, path: str) -> tuple[Tensor, int] | None:
        """The tensor through which a constant can be added to a layer's outputs, and with which sign."""
        if isinstance(layer := model.get_submodule(path), Transposed):
            return None  # Its taps go to different pixels.
        if (bias := layer._parameters.get("bias")) is not None:
            return bias, 1
        norm = norm_after(model, self.structure.graph, path)
        return (model.get_buffer(f"{norm}.running_mean"), -1) if norm else None

    def _covariance(self, path: str) -> Tensor:
        moments = self.moments[Probe(path, "input")]
        return regularised(moments.covariance(centred=bool(self._shifter(self.model, path))), moments.rows)

    def _split_inputs(self, changes: Changes) -> dict[str, tuple[list[int], list[int]]]:
        """For each reader, the channels that stay and those that go, of all the groups that it reads."""
        dropped, counts = defaultdict[str, set[int]](set), {}
        for name, kept in changes.items():
            group = self.groups[name]
            for op in group.readers:
                count = counts[op.module] = self._all_layers[op].inputs
                dropped[op.module].update(group.channels({*range(group.slices)} - {*kept}, count, op))
        return {path: (sorted({*range(counts[path])} - gone), sorted(gone)) for path, gone in dropped.items()}

    @torch.no_grad()
    def _fold(self, model: nn.Module, changes: Changes) -> None:
        """Make the readers ignore the channels that go, and take over what the others predict of them."""
        for path, (kept, gone) in self._split_inputs(changes).items():
            weight = weight_of(model, path)
            if moments := self.moments.get(Probe(path, "input")):
                covariance, lost = self._covariance(path)[kept], weight[:, gone].double()
                stand_ins = torch.linalg.solve(covariance[:, kept], covariance[:, gone])
                weight[:, kept] += torch.einsum("og...,kg->ok...", lost, stand_ins).to(weight)
                if shifter := self._shifter(model, path):
                    offset = moments.mean[gone] - moments.mean[kept] @ stand_ins
                    shift = (lost.reshape(*lost.shape[:2], -1).sum(2) @ offset).to(weight)
                    shifter[0].add_(shift, alpha=shifter[1])
            weight[:, gone] = 0

    def _check(self, names: Sequence[str]) -> None:
        """Each reader must get the very channels that it gets in the model with the others ignored."""
        changes = {}
        for name in names:
            levels, order = self.levels(name), np.random.default_rng(0).permutation(self.groups[name].slices)
            changes[name] = sorted(order[: levels[len(levels) // 2]].tolist())
        ignoring, narrowed, readers = copied(self.model), self.apply(changes), self._split_inputs(changes)
        self._fold(ignoring, changes)
        (expected, wide), (actual, slim) = (self._run(each, list(readers)) for each in (ignoring, narrowed))
        pairs = [
            (own, whole[..., kept])
            for path, (kept, _) in readers.items()
            for own, whole in zip(slim[path], wide[path], strict=True)
        ]
        if not all(agree(*pair) for pair in [*pairs, (actual, expected)]):
            raise UnrecordableError("the model's code mixes or reorders them")
        check_training(self.model, narrowed, self.structure.graph, self.example)

    def _run(self, model: nn.Module, readers: list[str]) -> tuple[Tensor, dict[str, list[Tensor]]]:
        read = defaultdict(list)

        def keep(path: str, layer: nn.Module, args: tuple[Tensor], _output: Tensor) -> None:
            read[path].append((args[0] if isinstance(layer, nn.Linear) else args[0].movedim(1, -1)).clone())

        with measuring(model), ExitStack() as hooks:
            for path in readers:
                hooks.enter_context(model.get_submodule(path).register_forward_hook(partial(keep, path)))
            return output_for(model, varied_pair(self.example)), read
