"""What stands in a model where removed layers stood."""

from typing import Any

from torch import Tensor, nn

from ..forward.inputs import first_tensor


class Removed(nn.Module):
    """Never called. It keeps the old module's plain settings, which parent modules may look up."""

    def __init__(self, old: nn.Module) -> None:
        super().__init__()
        plain = (bool, int, float, str)
        vars(self).update({key: value for key, value in vars(old).items() if isinstance(value, plain)})


class NoChannels(nn.Module):
    """A dense layer that adds nothing to the concatenation."""

    def forward(self, *inputs: Any) -> Tensor:
        return first_tensor(inputs)[:, :0]


class Unread(nn.Module):
    """Still called, but only removed branches read its result. A zero that broadcasts will do."""

    def forward(self, *inputs: Any) -> Tensor:
        given = first_tensor(inputs)
        return given.new_zeros([1] * given.ndim)


def replace_module(model: nn.Module, path: str, module: nn.Module) -> None:
    parent, _, name = path.rpartition(".")
    module.training = model.get_submodule(path).training
    model.get_submodule(parent)._modules[name] = module


def zeros_beside(stream: Tensor, channels: int) -> Tensor:
    """Stands for the channels that a removed branch put next to the stream."""
    return stream.new_zeros(stream.shape[0], channels, *stream.shape[2:])
