"""One optimizer step, over all workers."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from infoprune.modules import logits_of

from ..workers import Workers
from .distill import Teacher

_CLIPPED_NORM = 5.0


def autocast_type(precision: str, device: torch.device) -> torch.dtype | None:
    if precision == "auto":
        return torch.bfloat16 if device.type == "cuda" and torch.cuda.is_bf16_supported(False) else None
    return {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


class Stepper:
    def __init__(
        self,
        model: nn.Module,
        optimizers: list[torch.optim.Optimizer],
        teacher: Teacher | None,
        workers: Workers,
        precision: str,
    ) -> None:
        self.model, self.optimizers, self.teacher, self.workers = model, optimizers, teacher, workers
        self.parameters = list(model.parameters())
        self.peaks = [(group, group["lr"]) for each in optimizers for group in each.param_groups]
        self.autocast = autocast_type(precision, workers.device)
        self.scaler = torch.amp.GradScaler(workers.device.type, enabled=self.autocast is torch.float16)
        # Looking for unused parameters also stops DDP from regrouping its buckets after the first
        # step, which would change the order of sums, and so the bits, of a resumed run.
        self.shared = (
            DistributedDataParallel(model, process_group=workers.model_group, find_unused_parameters=True)
            if workers.count > 1
            else None
        )

    def __call__(
        self, batches: Iterator[tuple[Tensor, Tensor]], shares: list[float], rate_factor: float
    ) -> Tensor:
        """Take one batch for each share, and step. Returns this worker's part of the loss."""
        total = torch.zeros((), device=self.workers.device)
        for index, share in enumerate(shares):
            waits = self.shared is not None and index < len(shares) - 1
            with self.shared.no_sync() if self.shared and waits else nullcontext():
                loss = self._loss(*next(batches)) * share
                self.scaler.scale(loss * self.workers.count).backward()  # DDP averages over workers.
            total += loss.detach()
        for group, peak in self.peaks:
            group["lr"] = peak * rate_factor
        if self.teacher:
            # Just after a removal the feature losses are huge, and would swamp the momentum.
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.parameters, _CLIPPED_NORM, foreach=True)
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        return total

    def _loss(self, images: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(self.workers.device.type, self.autocast, enabled=self.autocast is not None):
            targets = self.teacher.targets(images) if self.teacher else []
            logits = logits_of((self.model if self.shared is None else self.shared)(images)).float()
        loss = functional.cross_entropy(logits, labels)
        return loss + self.teacher.loss(logits, targets) if self.teacher else loss

    def close(self) -> None:
        """Let go of the workers' group, which must be freed even while a traceback holds this object."""
        self.shared = None

    def state(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "scaler": self.scaler.state_dict(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        self.peaks = [(group, peak) for group, (_, peak) in zip(groups, self.peaks, strict=True)]
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
