"""FSDP: each worker holds a slice of the weights, their gradients and the optimizer's state."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.optim import Optimizer

from infoprune.forward.copying import copied
from infoprune.forward.frozen import to_default_layout
from infoprune.forward.logits import Logits

from .group import Workers
from .parallel import Parallel, sharded_like, whole


class Sharded(Parallel):
    """Trains a sharded copy. The given model holds weights only once they are gathered."""

    def __init__(self, entry: Logits, blocks: Collection[str], workers: Workers) -> None:
        self.given, self.blocks, self.workers = entry.model, blocks, workers
        group: Any = workers.model_group or torch.distributed.group.WORLD
        self.mesh = DeviceMesh.from_group(group, workers.device.type)
        self.idle: list[nn.Module] = []
        workers.copy_from_first(self.given)
        super().__init__(self._sharded(type(entry)(copied(self.given), entry.squashed)))
        self._release()

    def shard_too(self, teacher: Logits, original: nn.Module) -> None:
        """The model that the teacher is a copy of waits in the host's memory."""
        self._sharded(teacher)
        self.idle.append(original.cpu())

    @torch.no_grad()
    def gather(self) -> None:
        for own, trained in zip(self.given.parameters(), self.model.parameters(), strict=True):
            own.data = whole(trained).clone()
        for buffer, trained_buffer in zip(self.given.buffers(), self.model.buffers(), strict=True):
            buffer.copy_(trained_buffer)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        self.gather()
        try:
            yield
        finally:
            self._release()

    def restore(self, optimizers: list[Optimizer], state: dict[str, Any]) -> None:
        own = self.model.state_dict()
        self.model.load_state_dict(
            {name: sharded_like(each, own[name]) for name, each in state["model"].items()}
        )
        for optimizer, saved in zip(optimizers, state["optimizers"], strict=True):
            parameters = [each for part in optimizer.param_groups for each in part["params"]]
            for number, values in saved["state"].items():
                values |= {name: sharded_like(each, parameters[number]) for name, each in values.items()}
            optimizer.load_state_dict(saved)

    def close(self) -> None:
        for module in self.idle:
            module.to(self.workers.device)
        self.wrapped = self.model = self.given

    def _sharded(self, entry: Logits) -> Logits:
        to_default_layout(entry)
        for path, block in entry.model.named_modules():
            is_inner = any(path.startswith(f"{other}.") for other in self.blocks)
            if path and path in self.blocks and not is_inner and next(block.parameters(), None) is not None:
                fully_shard(block, mesh=self.mesh)
        fully_shard(entry, mesh=self.mesh, reshard_after_forward=True)
        return entry

    def _release(self) -> None:
        for parameter in self.given.parameters():
            parameter.data = parameter.new_empty(0)
