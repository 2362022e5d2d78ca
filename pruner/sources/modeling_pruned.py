"""A stock `transformers` model with the changes that its config lists under `pruning`.

infoprune copies this file into an exported folder. It needs only torch and transformers.
"""

from typing import Any

import torch
from torch import Tensor, nn


class Skipped(nn.Module):
    """Stands for a removed layer, so that its branch adds zeros to the stream."""

    def __init__(
        self, old: nn.Module, parts: int | None, channels: int | None, stride: int, adds: bool
    ) -> None:
        super().__init__()
        self.parts, self.channels, self.step, self.adds = parts, channels, stride, adds
        for name, value in vars(old).items():  # Its parent may look these up.
            if isinstance(value, (bool, int, float, str)):
                vars(self).setdefault(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given, *others = (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        for cache in (each for each in (*args, *kwargs.values()) if hasattr(each, "get_seq_length")):
            marks = given.new_zeros(len(given), 1, given.shape[1], 1)  # Masks follow the cache's length.
            cache.update(marks, marks, self.layer_idx)
        if self.adds:  # The layer was handed the stream, and added to it by itself.
            return others[0]
        if self.channels is not None:
            given = given[:, :1, :: self.step, :: self.step].expand(-1, self.channels, -1, -1)
        zeros = torch.zeros_like(given)
        return zeros if self.parts is None else (zeros, *[None] * (self.parts - 1))


def restructure(model: nn.Module, pruning: dict[str, Any]) -> None:
    for path, output in pruning["skipped"].items():
        model.set_submodule(path, Skipped(model.get_submodule(path), **output))
    for path in pruning["factored"]:
        first = model.get_submodule(path)
        second = nn.Linear(1, 1) if isinstance(first, nn.Linear) else type(first)(1, 1, 1)
        model.set_submodule(path, nn.Sequential(first, second))


def resize(model: nn.Module, pruning: dict[str, Any]) -> None:
    for key, shape in pruning["shapes"].items():
        path, _, name = key.rpartition(".")
        old = getattr(module := model.get_submodule(path), name)
        if shape is None:  # A bias has gone, or the scale of a removed branch.
            delattr(module, name)
            setattr(module, name, None if name == "bias" else 0.0)
        else:
            new = old.new_zeros(shape)
            setattr(module, name, nn.Parameter(new) if isinstance(old, nn.Parameter) else new)
    for key, value in pruning["sizes"].items():
        path, _, name = key.rpartition(".")
        setattr(model.get_submodule(path), name, tuple(value) if isinstance(value, list) else value)
