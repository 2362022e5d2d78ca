"""PyTorch itself, which serves the module as it is."""

from collections.abc import Sequence
from functools import partial

import torch

from ..forward.inputs import call
from ..structure.layers import Layer
from . import Runtime
from .timing import Clock, in_turns


def time_layers(layers: Sequence[Layer], clock: Clock, device: torch.device, _int8: bool) -> list[float]:
    with torch.random.fork_rng(devices=[]), clock.running():
        tasks = [
            partial(layer.module().to(device), torch.ones(layer.input_shape(clock.batch), device=device))
            for layer in layers
        ]
        return in_turns(tasks, 0).ms


EAGER = Runtime(
    "PyTorch",
    lambda model, _inputs, _metadata: model,
    lambda model, _threads: partial(call, model),
    time_layers,
)
