"""A model that works on smaller images than it was made for, and shrinks any others itself."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from .inputs import Inputs, map_tensors


@dataclass
class _Resize:
    """A forward pre-hook."""

    size: tuple[int, int]

    def __call__(self, _model: nn.Module, args: Any, kwargs: Any) -> Any:
        return resized((args, kwargs), self.size)


def resized(inputs: Inputs, size: tuple[int, int]) -> Inputs:
    def resize(images: Tensor) -> Tensor:
        if images.ndim != 4 or tuple(images.shape[2:]) == size:
            return images
        return functional.interpolate(images.float(), size, mode="bicubic", antialias=True).to(images.dtype)

    return map_tensors(resize, inputs)


def set_input_size(model: nn.Module, size: tuple[int, int]) -> None:
    if hook := _hook(model):
        hook.size = size
    else:
        model.register_forward_pre_hook(_Resize(size), with_kwargs=True)


def input_size(model: nn.Module) -> tuple[int, int] | None:
    """None for a model whose input was never shrunk."""
    return hook.size if (hook := _hook(model)) else None


def as_taken(model: nn.Module, inputs: Inputs) -> Inputs:
    """The inputs at the size that the model works on, which is how it is served."""
    return resized(inputs, size) if (size := input_size(model)) else inputs


def _hook(model: nn.Module) -> _Resize | None:
    return next((hook for hook in model._forward_pre_hooks.values() if isinstance(hook, _Resize)), None)
