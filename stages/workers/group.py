"""The processes that share a run. Everything here also works for one process with no group."""

import json
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from infoprune.errors import InputError, RunError, first_line

from .meeting import start_group
from .signals import Interrupted, StopRequest, exit_if_orphaned

T = TypeVar("T")
# Gloo raises plain RuntimeErrors. They name its source file, except from an operation that was
# still pending when another one timed out.
_GLOO_ERROR = re.compile(r"[/\\]gloo[/\\]|timeout caused pair closure")


@dataclass
class Workers:
    device: torch.device
    rank: int = 0
    count: int = 1
    control: Any = None  # A gloo group: agreeing on things never makes a GPU wait.
    store: dist.Store | None = None
    timeout_seconds: float = 0
    stop: StopRequest = field(default_factory=StopRequest)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def model_group(self) -> Any:
        """The group for weights and gradients. On GPUs that is the default one."""
        return None if self.device.type == "cuda" else self.control

    def on_first(self, work: Callable[[], T]) -> T:
        """Run `work` on the first worker, which alone touches the run folder, and give all its result."""
        return self.from_one(0, work() if self.is_first else None)

    def from_one(self, rank: int, value: Any) -> Any:
        """The value that this worker gave."""
        result = [value]
        if self.count > 1:
            dist.broadcast_object_list(result, rank, group=self.control)
        return result[0]

    def total(self, array: np.ndarray) -> np.ndarray:
        """The sum over workers. Exact, whatever their number, where only one of them fills each cell."""
        if self.count > 1:
            dist.all_reduce(torch.from_numpy(array), group=self.control)
        return array

    def gathered(self, array: np.ndarray) -> np.ndarray:
        """Every worker's array, stacked in the order of their ranks."""
        rows = np.zeros((self.count, *array.shape))
        rows[self.rank] = array
        return self.total(rows)

    def share(self, items: Sequence[T], measure: Callable[[T], np.ndarray], width: int = 1) -> np.ndarray:
        """One row per item, each measured by one worker."""
        rows = np.zeros((len(items), width))
        for turn in range(0, len(items), self.count):
            self.stop_if_asked()
            if (index := turn + self.rank) < len(items):
                rows[index] = measure(items[index])
        return self.total(rows)

    def agree(self, wish: bool = False) -> tuple[int, bool]:
        """The signal that any worker has had, or 0, and whether any has the wish."""
        flags = torch.tensor([self.stop.number, int(wish)])
        if self.count > 1:
            dist.all_reduce(flags, dist.ReduceOp.MAX, group=self.control)
        number, wished = flags.tolist()
        return number, bool(wished)

    def stop_if_asked(self) -> None:
        if number := self.agree()[0]:
            raise Interrupted(number)

    def copy_from_first(self, model: nn.Module) -> None:
        """BatchNorm statistics differ between workers after training; the first one's count."""
        for tensor in model.state_dict().values() if self.count > 1 else ():
            packed = tensor.contiguous()
            dist.broadcast(packed, 0, group=self.model_group)
            tensor.copy_(packed)

    def root_cause(self, error: Exception) -> Exception:
        """Publish this worker's error, unless another's came first: then that is what ended this one."""
        exit_if_orphaned()  # A worker that followed a killed launcher out is not the cause.
        if isinstance(error, dist.DistError) or _GLOO_ERROR.search(str(error)):
            error = RunError(
                f"A worker died, or gave no answer within --timeout ({self.timeout_seconds:g} s). "
                "Run the same command to continue."
            )
        known = isinstance(error, (InputError, RunError))
        message = str(error) if known else f"Worker {self.rank} failed: {first_line(error)}"
        node = os.environ.get("GROUP_RANK")
        first = own = json.dumps([self.rank, node, isinstance(error, InputError), message])
        with suppress(RuntimeError):
            first = self.store.compare_set("error", "", own).decode() if self.store else own
        if first == own:
            return error
        _, first_node, bad_input, message = json.loads(first)
        relayed = InputError(message) if bad_input else RunError(message)
        vars(relayed)["already_shown"] = first_node == node or os.environ.get("LOCAL_RANK") != "0"
        return relayed


def pick_device(name: str) -> torch.device:
    local = int(os.environ.get("LOCAL_RANK", 0))
    name = ("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise InputError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    number = int(index or 0) + local
    if number >= (present := torch.cuda.device_count()):
        raise InputError(
            f"GPU {number} is needed, but torch sees {present}. Lower --nproc, or use --device cpu."
        )
    return torch.device("cuda", number)


@contextmanager
def joined(device_name: str, timeout_seconds: float) -> Iterator[Workers]:
    """Join the group that torchrun describes in the environment, if there is one."""
    workers = Workers(pick_device(device_name), timeout_seconds=timeout_seconds)
    with torch.cuda.device(workers.device) if workers.device.type == "cuda" else nullcontext():
        yield from _in_group(workers, timedelta(seconds=timeout_seconds))


def _in_group(workers: Workers, timeout: timedelta) -> Iterator[Workers]:
    callers_group = dist.is_available() and dist.is_initialized()
    if not callers_group and int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield workers
        return
    try:
        if not callers_group:
            workers.store = start_group("nccl" if workers.device.type == "cuda" else "gloo", timeout)
        workers.rank, workers.count = dist.get_rank(), dist.get_world_size()
        # Not the default group, which cannot be freed: torch's lazy imports keep it as a default argument.
        workers.control = dist.new_group(None, timeout, "gloo")
        yield workers
    except Exception as error:
        if (cause := workers.root_cause(error)) is error:
            raise
        raise cause from error
    finally:
        _free_control_group(workers)
        # After an error, NCCL would wait for ranks that are stuck in a collective. torchrun ends those.
        would_wait = workers.device.type == "cuda" and isinstance(sys.exception(), Exception)
        if dist.is_initialized() and not callers_group and not would_wait:
            dist.destroy_process_group()


def _free_control_group(workers: Workers) -> None:
    """End gloo's threads now: one that drops its last tensor while Python exits aborts the process.

    They end only with the last reference to their group. DDP holds one, and a traceback may hold DDP.
    """
    if workers.control is None:
        return
    error = sys.exception()
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    dist.destroy_process_group(workers.control)
    workers.control = None
