"""Training a causal model: on the tokens that count, with its embeddings and its head left as they are."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from infoprune.forward.inputs import Inputs, first_tensor
from infoprune.forward.intercepting import watching
from infoprune.forward.kernels import FloatAttention
from infoprune.forward.padding import mask_of
from infoprune.forward.resizing import WHOLE
from infoprune.language.head import LABELS, UNCOUNTED
from infoprune.language.layout import container_of, layer_paths

from ..tasks.generate import Generate
from ..training.distill import Teacher, map_error
from ..training.optimizers import Schedule
from ..training.step import Stepper, autocast_type
from ..training.trainer import Trainer
from ..workers.group import Workers
from .sharing import shared_layers, skipping

TOKENS_PER_STEP = {"cpu": 1024, "cuda": 8192}
_STRETCHES = 5  # Of layers. The stream is matched between them.
_MOST_FIXED = 0.4  # Of the layers. The others have to make up for the cut.


class TokenStepper(Stepper):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.places: dict[str, str] = {}
        self.shared: list[str] = []
        if self.teacher:
            if self.task.recipe.early_maps:
                self.places = matching_layers(self.parallel.model, self.teacher.original)
            with self._computing():
                self.shared = shared_layers(self.parallel.model, self.teacher.model)
            self.teacher.give_maps_of([*self.places.values(), *self.shared[-1:]])

    def _attention(self, inputs: Inputs) -> AbstractContextManager[Any]:
        is_rounded_on_cpu = self.autocast and self.workers.device.type == "cpu"
        return FloatAttention() if is_rounded_on_cpu else super()._attention(inputs)

    def _loss(self, inputs: Inputs, labels: Any) -> Tensor:
        assert isinstance(self.task, Generate)
        recipe, real, counted = self.task.recipe, mask_of(inputs), inputs[LABELS] != UNCOUNTED
        labels, counted = inputs[LABELS][counted], counted[real]
        with self._computing():
            if not self.teacher:
                return self.task.loss(self.parallel.wrapped(inputs)[real].float()[counted], labels)
            *streams, wanted = self.teacher.targets(inputs)
            with (
                self._skipping(streams.pop(), real) if self.shared else nullcontext(),
                watching(self.parallel.model, self.places, lambda _, output: first_tensor(output)) as own,
            ):
                states = self.parallel.wrapped(inputs)[real].float()
            loss = self.task.mixed_loss(states[counted], labels, recipe.labels, wanted[counted])
        for weight, rows in ((recipe.last_map, slice(None)), (recipe.head_input, counted)):
            loss = loss + weight * map_error(states[rows], wanted[rows], WHOLE) if weight else loss
        for place, stream in zip(self.places, streams, strict=True):
            loss = loss + recipe.early_maps / len(streams) * _stream_error(own[place][real].float(), stream)
        return loss

    def _skipping(self, rows: Tensor, real: Any) -> AbstractContextManager[None]:
        """`rows` are the teacher's stream after the shared layers, at the real tokens."""
        stream = rows.new_zeros(*real.shape, rows.shape[1])
        stream[real] = rows
        return skipping(self.parallel.model, self.shared, stream)


def matching_layers(model: nn.Module, original: nn.Module) -> dict[str, str]:
    """Some of the model's layers, each with the original's that feeds the same next layer."""
    kept, names = layer_paths(model), layer_paths(original)
    following = sorted({len(kept) * each // _STRETCHES for each in range(1, _STRETCHES)} - {0})
    return {kept[each - 1]: names[names.index(kept[each]) - 1] for each in following}


def leading_layers(model: nn.Module, sizes: dict[str, int]) -> list[str]:
    """The first layers, which still compute just what the teacher's do. `sizes` are those of its weights."""
    own, paths = {name: each.numel() for name, each in model.named_parameters()}, layer_paths(model)
    container = container_of(model)[0] + "."
    changed = [
        int(name.removeprefix(container).partition(".")[0])
        for name, size in sizes.items()
        if name.startswith(container) and own.get(name) != size
    ]
    # The layer before a removed one has been refitted.
    return paths[: max(0, min(min(changed, default=0) - 1, round(_MOST_FIXED * len(paths))))]


def _stream_error(own: Tensor, wanted: Tensor) -> Tensor:
    """Each token counts relative to its own size, since a text's first one is huge."""
    return ((own - wanted).square().sum(1) / wanted.square().sum(1).clamp(min=1e-12)).mean()


@dataclass(frozen=True)
class TokenTrainer(Trainer):
    @contextmanager
    def stepping(
        self, model: Any, schedule: Schedule, teacher: Teacher | None, workers: Workers
    ) -> Iterator[tuple[Stepper, torch.memory_format]]:
        assert isinstance(self.task, Generate)
        # Taken now, since sharding the starting model for stage 0 empties its weights.
        self.task.head_on(workers.device, autocast_type(self._precision, workers.device))
        fixed = {each for module in self._fixed(model) for each in module.parameters()}
        for weight in (each for each in model.parameters() if each not in fixed):
            weight.data = weight.data.clone()  # Until now it was shared with the model that it came from.
        with super().stepping(model, schedule, teacher, workers) as found:
            yield found

    @property
    def _usual_batch_size(self) -> int:
        assert self.feed.lengths is not None
        return max(2, round(TOKENS_PER_STEP[self.feed.device.type] / self.feed.lengths.mean()))

    @property
    def _stepper(self) -> Any:
        return TokenStepper

    def _fixed(self, model: Any) -> list[nn.Module]:
        fixed = [*super()._fixed(model), model.get_output_embeddings()]
        if self.settings.distill and not self.task.recipe.labels:
            fixed += map(model.get_submodule, leading_layers(model, self.structure.graph.sizes))
        return fixed

    def _blocks(self, model: nn.Module) -> set[str]:
        return set(layer_paths(model))
