"""Narrowing: dropping inner channels, MLP neurons or attention heads."""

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
from ..structure.graph import Op
from ..structure.layers import Layer
from ..structure.narrowing import narrow
from ..structure.recording import UnrecordableError
from ..structure.surgery import mark_as_cut
from .elimination import elimination_errors, regularised
from .moments import Probe, norm_after, output_scales
from .move import Effect, Move, Trial, Work, aligned_levels, failures

_SHARES = np.arange(1, 8) / 8
_THIN_LEVELS = (6, 4, 3, 2)  # For channels that are too few for the multiples that kernels like.


class Width(Move):
    """A level is the number of a group's slices that stay. A plan lists them."""

    @classmethod
    def work(cls, units: int, layers: Sequence[Layer]) -> Work:
        return Work(units, [each.inputs for each in layers], 8)

    @cached_property
    def groups(self) -> dict[str, Group]:
        return find_groups(self.model, self.structure, self.layers)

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
        return [count for count in counts if count > any(op in self.layers for op in group.between)]

    def full_level(self, name: str) -> int:
        return self.groups[name].slices

    def effect(self, name: str, level: int) -> Effect:
        group, effect = self.groups[name], Effect()
        for op in (*group.writers, *group.between, *group.readers):
            if op not in self.layers:
                effect[op] = level / group.slices
                continue
            counts = (
                ["outputs"]
                if op in group.writers
                else ["inputs", "outputs", "groups"]
                if op in group.between
                else []
            )
            counts += ["inputs"] if op in group.readers else []
            layer = self.layers[op]
            effect[op] = (
                replace(layer, **{each: getattr(layer, each) * level // group.slices for each in counts}),
            )
        return effect

    def probes(self, name: str) -> list[Probe]:
        return [Probe(op.module, "input") for op in self.groups[name].readers]

    def parts(self, name: str) -> np.ndarray:
        if name not in self._parts:
            group = self.groups[name]
            op = group.readers[0]
            weight = self.model.get_parameter(f"{op.module}.weight").detach().double()
            # Each tap of a kernel counts as an output of its own.
            taps = weight.reshape(*weight.shape[:2], -1).mT
            rows = (taps * output_scales(self.model, self.structure.graph, op)[:, None, None]).flatten(0, 1)
            self._parts[name] = elimination_errors(rows, self._covariance(op), group.slices)
        return self._parts[name]

    def errors(self, name: str) -> np.ndarray:
        return np.sort(self.parts(name))[[-level - 1 for level in self.levels(name)]]

    def change(self, name: str, level: int) -> list[int]:
        if not self.moments:
            return list(range(level))
        return sorted(np.argsort(self.parts(name), kind="stable")[-level:].tolist())

    @contextmanager
    def tried(self, name: str, level: int) -> Iterator[Trial]:
        group = self.groups[name]
        with restored(
            self.model.get_submodule(each.module) for op in group.readers for each in self._with_norm(op)
        ):
            self._fold(self.model, group, self.change(name, level))
            yield Trial(self.model)

    def apply(self, changes: Mapping[str, list[int]]) -> nn.Module:
        if unknown := [name for name in changes if name not in self.groups]:
            raise InputError(f"The model has no inner channels at {unknown[0]}.")
        model = copied(self.model)
        for name, kept in changes.items():
            self._fold(model, self.groups[name], kept)
        for name, kept in changes.items():
            narrow(model, self.groups[name], self.layers, kept)
        mark_as_cut(model, self.structure.branches.values())
        return model

    def _with_norm(self, op: Op) -> list[Op]:
        return [op, *op.consumers] if norm_after(self.model, self.structure.graph, op) else [op]

    def _can_shift(self, op: Op) -> bool:
        return f"{op.module}.bias" in op.parameters or len(self._with_norm(op)) > 1

    def _covariance(self, op: Op) -> Tensor:
        moments = self.moments[Probe(op.module, "input")]
        return regularised(moments.covariance(centred=self._can_shift(op)), moments.rows)

    @torch.no_grad()
    def _fold(self, model: nn.Module, group: Group, slices: list[int]) -> None:
        """Make the readers ignore the other slices, and take over what the kept ones predict of them."""
        for op in group.readers:
            weight = model.get_parameter(f"{op.module}.weight")
            kept = group.channels(slices, weight.shape[1])
            gone = sorted(set(range(weight.shape[1])) - set(kept))
            if moments := self.moments.get(Probe(op.module, "input")):
                covariance, lost = self._covariance(op)[kept], weight[:, gone].double()
                stand_ins = torch.linalg.solve(covariance[:, kept], covariance[:, gone])
                weight[:, kept] += torch.einsum("og...,kg->ok...", lost, stand_ins).to(weight)
                offset = moments.mean[gone] - moments.mean[kept] @ stand_ins
                shift = (lost.reshape(*lost.shape[:2], -1).sum(2) @ offset).to(weight)
                if f"{op.module}.bias" in op.parameters:
                    model.get_parameter(f"{op.module}.bias").add_(shift)
                elif self._can_shift(op):
                    model.get_buffer(f"{op.consumers[0].module}.running_mean").sub_(shift)
            weight[:, gone] = 0

    def _check(self, names: Sequence[str]) -> None:
        """Each reader must get the very channels that it gets in the model with the others ignored."""
        changes = {}
        for name in names:
            levels, order = self.levels(name), np.random.default_rng(0).permutation(self.groups[name].slices)
            changes[name] = sorted(order[: levels[len(levels) // 2]].tolist())
        ignoring, readers = (
            copied(self.model),
            [op.module for name in names for op in self.groups[name].readers],
        )
        for name, kept in changes.items():
            self._fold(ignoring, self.groups[name], kept)
        (expected, wide), (actual, slim) = (
            self._run(each, readers) for each in (ignoring, self.apply(changes))
        )
        pairs = [
            (slim[op.module], wide[op.module][..., self.groups[name].channels(kept, self.layers[op].inputs)])
            for name, kept in changes.items()
            for op in self.groups[name].readers
        ]
        if not all(agree(*pair) for pair in [*pairs, (actual, expected)]):
            raise UnrecordableError("the model's code mixes or reorders them")

    def _run(self, model: nn.Module, readers: list[str]) -> tuple[Tensor, dict[str, Tensor]]:
        read = {}

        def keep(path: str, layer: nn.Module, args: tuple[Tensor], _output: Tensor) -> None:
            read[path] = (args[0] if isinstance(layer, nn.Linear) else args[0].movedim(1, -1)).clone()

        with measuring(model), ExitStack() as hooks:
            for path in readers:
                hooks.enter_context(model.get_submodule(path).register_forward_hook(partial(keep, path)))
            return output_for(model, varied_pair(self.example)), read
