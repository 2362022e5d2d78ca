"""PyTorch itself, which serves the module as it is."""

from functools import partial
from typing import Any

import torch
from torch import nn

from ...forward.inputs import Inputs, call
from ...language.notes import is_causal
from ...language.running import InTorch
from ..backend import Backend


class Eager(Backend):
    title = "PyTorch"

    def is_on_gpu(self, device: torch.device) -> bool:
        return device.type == "cuda"

    def export(
        self, model: nn.Module, inputs: Inputs, metadata: dict[str, str], fold: bool = True
    ) -> nn.Module:
        return model

    def open(self, content: nn.Module, threads: int | None) -> Any:
        return InTorch(content) if is_causal(content) else partial(call, content)
