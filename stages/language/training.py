"""Training a causal model: on the tokens that count, with its embeddings and its head left as they are."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from infoprune.forward.inputs import Inputs
from infoprune.forward.padding import mask_of
from infoprune.language.head import LABELS, UNCOUNTED
from infoprune.language.layout import container_of

from ..tasks.generate import Generate
from ..training.distill import Teacher
from ..training.optimizers import Schedule
from ..training.step import Stepper
from ..training.trainer import Trainer
from ..workers.group import Workers

TOKENS_PER_STEP = {"cpu": 1024, "cuda": 8192}


class TokenStepper(Stepper):
    def _loss(self, inputs: Inputs, labels: Any) -> Tensor:
        assert isinstance(self.task, Generate)
        counted = inputs[LABELS] != UNCOUNTED
        with self._computing():
            wanted = self.teacher.targets(inputs)[-1][counted[mask_of(inputs)]] if self.teacher else None
            states = self.parallel.wrapped(inputs)[counted].float()
            share = self.task.recipe.labels if self.teacher else 1
            return self.task.mixed_loss(states, inputs[LABELS][counted], share, wanted)


@dataclass(frozen=True)
class TokenTrainer(Trainer):
    @contextmanager
    def stepping(
        self, model: Any, schedule: Schedule, teacher: Teacher | None, workers: Workers
    ) -> Iterator[tuple[Stepper, torch.memory_format]]:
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
        return [*super()._fixed(model), model.get_output_embeddings()]

    def _blocks(self, model: nn.Module) -> set[str]:
        path, layers = container_of(model)
        return {f"{path}.{name}" for name in layers._modules}
