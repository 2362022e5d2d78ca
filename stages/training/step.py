"""One optimizer step, over all workers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from infoprune.forward.inputs import Inputs, map_tensors
from infoprune.forward.kernels import attention_for_training, convolutions_for_training
from infoprune.forward.padding import mask_of

from ..data.feed import Blended
from ..tasks.task import Task
from ..workers.group import Workers
from ..workers.parallel import Parallel
from .adascale import Gain
from .distill import Teacher
from .outside import Taught

_CLIPPED_NORM = 5.0


def cpu_has_bf16() -> bool:
    """Without instructions for it, bf16 is far slower than float32."""
    return torch.cpu._is_avx512_bf16_supported()


def autocast_type(precision: str, device: torch.device) -> torch.dtype | None:
    if precision == "auto":
        return torch.bfloat16 if device.type == "cuda" and torch.cuda.is_bf16_supported(False) else None
    return {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


class _Together:
    """Several optimizers as one, so that an overflow in any gradient skips the step for all."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self.optimizers = optimizers
        self.param_groups = [group for optimizer in optimizers for group in optimizer.param_groups]

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()


class Stepper:
    def __init__(
        self,
        parallel: Parallel,
        optimizers: list[torch.optim.Optimizer],
        task: Task,
        teacher: Teacher | None,
        workers: Workers,
        precision: str,
    ) -> None:
        self.optimizers, self.task, self.teacher, self.workers = optimizers, task, teacher, workers
        self.parallel, self.parameters = parallel, list(parallel.model.parameters())
        self.gain: Gain | None = None
        self.peaks = [group["lr"] for group in _Together(optimizers).param_groups]
        self.autocast = autocast_type(precision, workers.device)
        self.convolutions = convolutions_for_training(parallel.model, workers.device, self.autocast)
        self.scaler = torch.amp.GradScaler(workers.device.type, enabled=self.autocast is torch.float16)

    def __call__(
        self, batches: Iterator[tuple[Inputs, Any]], shares: list[float], rate_factor: float
    ) -> Tensor:
        """Take one batch for each share, and step. Returns this worker's part of the loss."""
        total = torch.zeros((), device=self.workers.device)
        for index, share in enumerate(shares):
            inputs, labels = next(batches)
            with (
                self.parallel.accumulating() if index < len(shares) - 1 else nullcontext(),
                self._attention(inputs),
                self.convolutions,
            ):
                loss = self._loss(inputs, labels) * share
                if self.gain:
                    self.gain.expect(share, self.workers.count * self.scaler.get_scale())
                self.scaler.scale(loss * self.workers.count).backward()  # Workers' gradients are averaged.
            total += loss.detach()
        together: Any = _Together(self.optimizers)
        self.scaler.unscale_(together)
        rate_factor *= self.gain.update() if self.gain else 1
        for group, peak in zip(together.param_groups, self.peaks, strict=True):
            group["lr"] = peak * rate_factor
        if self.teacher:
            # Just after a removal the feature losses are huge, and would swamp the momentum.
            nn.utils.clip_grad_norm_(self.parameters, _CLIPPED_NORM, foreach=True)
        self.scaler.step(together)
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        self.scaler.update()
        return total

    def _loss(self, inputs: Inputs, labels: Any) -> Tensor:
        labels, taught = labels if isinstance(labels, Taught) else (labels, None)
        with self._computing():
            targets = self.teacher.targets(inputs) if self.teacher else []
            with self.teacher.watching(self.parallel.model) if self.teacher else nullcontext():
                output = map_tensors(Tensor.float, self.parallel.wrapped(inputs))
        if isinstance(labels, Blended):
            loss = self.task.loss(output, labels.first).lerp(
                self.task.loss(output, labels.second), labels.share
            )
        else:
            loss = self.task.loss(output, labels)
        recipe = self.task.recipe
        if self.teacher:
            targets = targets if taught is None else [*targets[:-1], taught]
            return recipe.labels * loss + self.teacher.loss(output, targets, mask_of(inputs))
        if taught is None:
            return loss
        return recipe.labels * loss + self.task.distillation_loss(output, taught, recipe.temperature)

    def _attention(self, inputs: Inputs) -> AbstractContextManager[Any]:
        return attention_for_training(inputs, self.workers.device, self.autocast)

    def _computing(self) -> torch.autocast:
        return torch.autocast(self.workers.device.type, self.autocast, enabled=self.autocast is not None)

    def state(self) -> dict[str, Any]:
        own = {"scaler": self.scaler.state_dict(), "gain": self.gain.averages if self.gain else None}
        return self.parallel.state(self.optimizers) | own

    def restore(self, state: dict[str, Any]) -> None:
        self.parallel.restore(self.optimizers, state)
        if self.gain:
            self.gain.averages = state["gain"]
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
