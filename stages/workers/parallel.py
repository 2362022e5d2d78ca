"""How one model is trained by several workers. The training loop sees only `Parallel`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from infoprune.forward.logits import Logits

from .group import Workers


class Parallel:
    """One process that holds the whole model. The other kinds override what differs."""

    def __init__(self, entry: Logits) -> None:
        self.model = entry.model
        self.wrapped: nn.Module = entry  # What the forward pass goes through.

    def accumulating(self) -> AbstractContextManager[None]:
        """For a pass whose gradients need not be exchanged yet."""
        return nullcontext()

    def gather(self) -> None:
        """Leave the trained weights in the model that was given."""

    def gathered(self) -> AbstractContextManager[None]:
        """As `gather`, for a while."""
        return nullcontext()

    def state(self, optimizers: list[Optimizer]) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizers": [each.state_dict() for each in optimizers]}

    def restore(self, optimizers: list[Optimizer], state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        for optimizer, saved in zip(optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)

    def close(self) -> None:
        """Let go of the workers' group, which must be freed even while a traceback holds this object."""
        self.wrapped = self.model


class Replicated(Parallel):
    """Every worker holds the whole model, and gradients are averaged."""

    def __init__(self, entry: Logits, workers: Workers) -> None:
        super().__init__(entry)
        # Looking for unused parameters also stops DDP from regrouping its buckets after the first
        # step, which would change the order of sums, and so the bits, of a resumed run.
        self.wrapped = DistributedDataParallel(
            entry, process_group=workers.model_group, find_unused_parameters=True
        )

    def accumulating(self) -> AbstractContextManager[None]:
        assert isinstance(self.wrapped, DistributedDataParallel)
        return self.wrapped.no_sync()


def spread(entry: Logits, workers: Workers) -> Parallel:
    return Replicated(entry, workers) if workers.count > 1 else Parallel(entry)


def is_shard(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def whole(tensor: Any) -> Tensor:
    """All workers must ask together for a tensor that is sharded."""
    return tensor.full_tensor() if is_shard(tensor) else tensor


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_shard(tensor) else tensor


def sharded_like(values: Any, other: Any) -> Tensor:
    """This worker's slice of `values`, if `other` has their shape and is sharded."""
    if is_shard(values) or not is_shard(other) or getattr(values, "shape", None) != other.shape:
        return values
    from torch.distributed.tensor import distribute_tensor  # Slow to import.

    return distribute_tensor(values.to(other.device), other.device_mesh, other.placements, src_data_rank=None)
