"""Learning from the original model: its logits, and its feature maps at the end of each group."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from infoprune.forward.frozen import Frozen
from infoprune.forward.inputs import Inputs, chunks, first_tensor, in_layout
from infoprune.structure.branches import Structure

from ..tasks import Task

_LAST_MAP_WEIGHT = 150.0
_EARLY_MAPS_WEIGHT = 30.0  # Shared among them.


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
    def __init__(self, original: nn.Module, structure: Structure, example: Inputs, task: Task) -> None:
        self.task, self.places = task, feature_places(structure)
        super().__init__(original, structure.graph, example, watched=self.places)
        self.student_maps: dict[str, Tensor] = {}

    @contextmanager
    def watching(self, student: nn.Module) -> Iterator[None]:
        with _collecting(student, self.places, self.student_maps):
            yield

    def targets(self, inputs: Inputs) -> list[Tensor]:
        """The teacher's maps, then its output."""
        maps: dict[str, Tensor] = {}
        found = []
        with torch.no_grad(), _collecting(self.model, self.places, maps):
            for chunk in chunks(inputs, self.chunk):
                output = self.logits(in_layout(chunk, self.layout))
                found.append([*(maps[place] for place in self.places), output])
        return [self._joined(parts, len(first_tensor(inputs))) for parts in zip(*found, strict=True)]

    def _joined(self, parts: tuple[Tensor, ...], count: int) -> Tensor:
        if len(parts) == 1:
            return parts[0].float()
        # Sequence-first transformers keep the batch on the second axis.
        sizes = [min(self.chunk, count - start) for start in range(0, count, self.chunk)]
        second = parts[0].ndim > 1 and [len(each) for each in parts] != sizes == [
            each.shape[1] for each in parts
        ]
        return torch.cat(parts, int(second)).float()

    def loss(self, output: Tensor, targets: list[Tensor]) -> Tensor:
        *maps, teacher_output = targets
        loss = self.task.distillation_loss(output, teacher_output)
        for place, wanted in zip(self.places, maps, strict=True):
            weight = _LAST_MAP_WEIGHT if place == self.places[-1] else _EARLY_MAPS_WEIGHT / (len(maps) - 1)
            variance = (wanted.square().mean() - wanted.mean().square()).clamp(min=1e-12)
            loss = loss + functional.mse_loss(self.student_maps.pop(place).float(), wanted) * (
                weight / variance
            )
        return loss


@contextmanager
def _collecting(model: nn.Module, places: list[str], maps: dict[str, Tensor]) -> Iterator[None]:
    def keep(place: str, _module: nn.Module, _args: Any, output: Any) -> None:
        maps[place] = first_tensor(output).clone()  # The next layer may work in place.

    with ExitStack() as hooks:
        for place in places:
            hooks.enter_context(model.get_submodule(place).register_forward_hook(partial(keep, place)))
        yield
