"""Learning from the original model: its logits, what its head reads, and its map after each group."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils import _pytree as pytree

from infoprune.forward.copying import has_plain_weight
from infoprune.forward.frozen import Frozen
from infoprune.forward.inputs import Inputs, chunks, first_tensor, in_layout, map_tensors, tensors_in
from infoprune.forward.intercepting import watching
from infoprune.forward.logits import Logits
from infoprune.forward.modes import head_inputs
from infoprune.forward.padding import Padded, mask_of, real_rows
from infoprune.forward.resizing import WHOLE, Shares, shares_seen
from infoprune.structure.branches import Structure

from ..tasks.task import Task

_CACHED_BYTES = 2**31


def feature_places(original: Structure) -> list[str]:
    """Modules whose output has the same meaning and shape before and after any removal.

    Residual units give the last block of each run of equal shapes. Dense layers change the width
    of their own block, so they give the layer that reads the finished block.
    """
    places = []
    inside = {op for branch in original.branches.values() for op in branch.ops}
    for _, group in groupby(original.branches.values(), lambda each: each.merge.shape[2 * each.is_dense :]):
        last = list(group)[-1]
        if last.is_dense:
            after = [each.op for each in last.readers if not each.is_norm and each.op not in inside]
            places += [op.module for op in after[:1] if len(op.shape) == 4]
        elif last.spills or (last.owner.output is not None and last.owner.output.shape == last.merge.shape):
            places.append(last.owner.path)
    return [path for path in dict.fromkeys(places) if path and original.graph.calls[path] == 1]


class Teacher(Frozen):
    def __init__(
        self,
        original: nn.Module,
        structure: Structure,
        example: Inputs,
        task: Task,
    ) -> None:
        self.task, self.recipe, self.places = task, task.recipe, feature_places(structure)
        self.weights = {place: self.recipe.early_maps / (len(self.places) - 1) for place in self.places[:-1]}
        self.weights |= dict.fromkeys(self.places[-1:], self.recipe.last_map)
        self.head = structure.graph.head if self.recipe.head_input else None
        self.weights |= {self.head: self.recipe.head_input} if self.head else {}
        super().__init__(original, structure.graph, example, watched=self.places)
        self.logits = task.entry(self.model, structure.graph.squashed)
        self.map_share = 1.0  # Of the weights, in this step.
        self.student_maps: dict[str, Tensor] = {}
        self.sides, self.student_sees = first_tensor(example).shape[2:], WHOLE
        self.cache: dict[bytes, list[Any]] = {}
        self.room, self.original = _CACHED_BYTES, original

    def in_lockstep(self) -> Logits:
        """For sharding: from now on it makes one pass for every batch, as on each other worker."""
        self.chunk, self.layout, self.room = sys.maxsize, torch.contiguous_format, 0
        return self.logits

    def give_maps_of(self, places: list[str]) -> None:
        """For a loss of the caller's own: `targets` then holds these modules' outputs, and no others."""
        if places != self.places:
            self.room += sum(len(key) + _bytes_of(targets) for key, targets in self.cache.items())
            self.cache = {}
        self.places, self.head = places, None

    def round_weights(self, kind: torch.dtype) -> None:
        """Autocast would do so anew in each step."""
        for layer in (each for each in self.model.modules() if type(each) is nn.Linear):
            if has_plain_weight(layer):
                layer.weight = nn.Parameter(layer.weight.to(kind), requires_grad=False)

    @contextmanager
    def watching(self, student: nn.Module) -> Iterator[None]:
        self.student_sees = shares_seen(student, self.sides)
        with (
            watching(student, self.places, _copy_of_output) as self.student_maps,
            head_inputs(student, self.head) as seen,
        ):
            yield
        self.student_maps |= {self.head: seen[-1]} if self.head else {}

    def targets(self, inputs: Inputs) -> list[Any]:
        """The teacher's maps, then its output. Texts come again as they were, so theirs are kept."""
        if not isinstance(inputs, Padded):
            return self._computed(inputs)
        key = torch.stack(list(inputs.values())).int().cpu().numpy().tobytes()
        if (targets := self.cache.get(key)) is None:
            # Rounded whether or not they are kept, so that the cache's size changes no result.
            *maps, output = self._computed(inputs)
            targets = [*(each.bfloat16().cpu() for each in maps), map_tensors(Tensor.cpu, output)]
            if (size := len(key) + _bytes_of(targets)) <= self.room:
                self.cache[key], self.room = targets, self.room - size
        return map_tensors(lambda each: each.to(first_tensor(inputs).device).float(), targets)

    def _computed(self, inputs: Inputs) -> list[Any]:
        found = []
        with (
            torch.no_grad(),
            watching(self.model, self.places, _copy_of_output) as maps,
            head_inputs(self.model, self.head) as seen,
        ):
            for chunk in chunks(inputs, self.chunk):
                output = self.logits(in_layout(chunk, self.layout))
                values = [*(maps[place] for place in self.places), *seen[-1:], output]
                found.append(map_tensors(partial(real_rows, mask=mask_of(chunk)), values))
        return pytree.tree_map(lambda *parts: self._joined(parts, len(first_tensor(inputs))), *found)

    def _joined(self, parts: tuple[Tensor, ...], count: int) -> Tensor:
        if len(parts) == 1:
            return parts[0].float()
        # Sequence-first transformers keep the batch on the second axis.
        sizes = [min(self.chunk, count - start) for start in range(0, count, self.chunk)]
        second = parts[0].ndim > 1 and [len(each) for each in parts] != sizes == [
            each.shape[1] for each in parts
        ]
        return torch.cat(parts, int(second)).float()

    def loss(self, output: Any, targets: list[Any], mask: Tensor | None = None) -> Tensor:
        *maps, teacher_output = targets
        output = map_tensors(partial(real_rows, mask=mask), output)
        loss = self.task.distillation_loss(output, teacher_output, self.recipe.temperature)
        for (place, weight), wanted in zip(self.weights.items(), maps, strict=True):
            own = real_rows(self.student_maps.pop(place), mask)
            loss = loss + self.map_share * weight * map_error(own.float(), wanted, self.student_sees)
        return loss


def map_error(own: Tensor, wanted: Tensor, sees: Shares) -> Tensor | float:
    """The squared error as a share of the teacher's variance."""
    if own.ndim == 4 and own.shape[:2] == wanted.shape[:2]:
        wanted = _as_seen(wanted, own.shape, sees)
    if own.shape != wanted.shape:  # Tokens of a smaller image, or fewer channels, have no match.
        return 0.0
    return functional.mse_loss(own, wanted) / (wanted.square().mean() - wanted.mean().square()).clamp(
        min=1e-12
    )


def _as_seen(maps: Tensor, shape: torch.Size, shares: Shares) -> Tensor:
    """The part of the teacher's maps that lies under the student's, on the student's grid."""
    if shares != WHOLE:
        window = maps.new_tensor([[shares[1], 0, 0], [0, shares[0], 0]]).expand(len(maps), -1, -1)
        grid = functional.affine_grid(window, list(shape), align_corners=False)
        return functional.grid_sample(maps, grid, padding_mode="border", align_corners=False)
    if maps.shape == shape:
        return maps
    return functional.interpolate(maps, shape[2:], mode="bilinear", antialias=True)


def _bytes_of(targets: list[Any]) -> int:
    return sum(each.nbytes for each in tensors_in(targets))


def _copy_of_output(_args: Any, output: Any) -> Tensor:
    return first_tensor(output).clone()  # The next layer may work in place.
