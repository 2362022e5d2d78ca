"""Whether a language model fits, worked out from its config before any weight is fetched."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from infoprune.errors import InputError

from ..training.config import TrainingConfig
from ..workers.group import Workers
from .training import TOKENS_PER_STEP

# In times the model's float32 weights.
_SEARCHING = 2.2  # The starting model, the one before the cut and the cut one, which share much.
_TRAINING = 4.0  # The student, its gradients, and the optimizer's two averages.
_TEACHING = 1.5  # The starting model, and its rounded copy.
_ACTIVATIONS = 96  # Bytes for each token of a training pass, each layer, and each channel of the stream.
_PROCESS = 1e9  # Bytes, for the libraries.
_WIDTHS, _DEPTHS = ("hidden_size", "n_embd", "d_model"), ("num_hidden_layers", "n_layer", "num_layers")


def needed_bytes(parameters: int, stream: int, tokens: float, shards: int) -> float:
    """On a worker's own device.

    `stream` is the width times the layers. `tokens` are those of a training pass, or 0 if there is none.
    `shards` is the number of workers under FSDP, or 1.
    """
    weights = (_TRAINING + _TEACHING) / shards + (shards > 1)  # The student is whole between epochs.
    training = 4 * parameters * weights + _ACTIVATIONS * stream * tokens if tokens else 0
    return _PROCESS + max(4 * parameters * _SEARCHING, training)


def check_memory(parameters: int, config: dict[str, Any], training: TrainingConfig, workers: Workers) -> None:
    trains = training.epochs != 0 or bool(training.train_epochs)
    step = TOKENS_PER_STEP[workers.device.type]  # The passages' length is not known yet.
    width, layers = (next(filter(None, map(config.get, names)), 0) for names in (_WIDTHS, _DEPTHS))
    tokens, shards = (
        step / workers.count / training.accumulate,
        workers.count if training.parallel == "fsdp" else 1,
    )
    needed = needed_bytes(parameters, width * layers, tokens * trains, shards)
    here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    places = {
        "this machine": (here * (needed if workers.device.type == "cpu" else 4 * parameters), _host_bytes())
    }
    if workers.device.type == "cuda":
        places["a GPU"] = needed, torch.cuda.get_device_properties(workers.device).total_memory
    for place, (wanted, room) in places.items():
        if wanted > room:
            cure = (
                ", --accumulate, --parallel fsdp on several GPUs, or --epochs 0, which needs no training"
                * trains
            )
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
