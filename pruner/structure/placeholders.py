"""What stands in a model where removed layers stood."""

from typing import Any

from torch import Tensor, nn

from ..modules import tensors_in


class Removed(nn.Module):
    """Never called. It keeps the old module's plain settings, which parent modules may look up."""

    def __init__(self, old: nn.Module) -> None:
        super().__init__()
        plain = (bool, int, float, str)
        vars(self).update({key: value for key, value in vars(old).items() if isinstance(value, plain)})


class NoChannels(nn.Module):
    """A dense layer that adds nothing to the concatenation."""

    def forward(self, *inputs: Any) -> Tensor:
        return next(tensors_in(inputs))[:, :0]
