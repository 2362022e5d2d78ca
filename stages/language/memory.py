"""Whether a language model fits, worked out from its config before any weight is fetched."""

import os
from contextlib import suppress
from pathlib import Path

import torch

from infoprune.errors import InputError

from ..workers.group import Workers

# In times the model's float32 weights.
_SEARCHING = 2.2  # The starting model, the one before the cut and the cut one, which share much.
_TRAINING = 4.0  # The student, its gradients, and the optimizer's two averages.
_TEACHING = 1.5  # The starting model, and its rounded copy.


def needed_bytes(parameters: int, trains: bool, shards: int) -> float:
    """On a worker's own device, beside activations. `shards` is the number of workers under FSDP, or 1."""
    training = (_TRAINING + _TEACHING) / shards + (shards > 1)  # The student is whole between epochs.
    return 4 * parameters * max(_SEARCHING, training * trains)


def check_memory(parameters: int, trains: bool, is_sharded: bool, workers: Workers) -> None:
    here, needed = (
        int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        needed_bytes(parameters, trains, workers.count if is_sharded else 1),
    )
    places = {
        "this machine": (here * (needed if workers.device.type == "cpu" else 4 * parameters), _host_bytes())
    }
    if workers.device.type == "cuda":
        places["a GPU"] = needed, torch.cuda.get_device_properties(workers.device).total_memory
    for place, (wanted, room) in places.items():
        if wanted > room:
            cure = ", --parallel fsdp on several GPUs, or --epochs 0, which needs no training" * trains
            raise InputError(
                f"A model of {parameters / 1e9:.2g} billion weights needs about {wanted / 1e9:,.0f} GB, "
                f"and {place} has {room / 1e9:,.0f}. Take a smaller model or more memory{cure}."
            )


def _host_bytes() -> float:
    """A container's limit, if it has a lower one."""
    limits = [float("inf")]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)
