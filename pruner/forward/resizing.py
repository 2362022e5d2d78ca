"""A model that works on smaller images than it was made for, and shrinks or trims any others itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from .inputs import Inputs, map_tensors

Sides = tuple[int, int]
Shares = tuple[float, float]
WHOLE: Shares = (1.0, 1.0)


@dataclass
class _Resize:
    """A forward pre-hook."""

    size: Sides
    shown: dict[tuple[int, ...], Shares]  # At each size that it has had: how much of the first view is left.

    def __call__(self, _model: nn.Module, args: Any, kwargs: Any) -> Any:
        return map_tensors(self.fitted, (args, kwargs))

    def shares_of(self, sides: Sequence[int]) -> Shares:
        (height, width), given = self.shown[self.size], self.shown.get(tuple(sides), WHOLE)
        return height / given[0], width / given[1]

    def fitted(self, images: Tensor) -> Tensor:
        if images.ndim != 4:
            return images
        sides = images.shape[2:]
        return images if sides == self.size else resized(middle(images, self.shares_of(sides)), self.size)


def middle(images: Tensor, shares: Shares) -> Tensor:
    for axis, share in zip((2, 3), shares, strict=True):
        kept = max(1, round(images.shape[axis] * share))
        images = images.narrow(axis, round((images.shape[axis] - kept) / 2), kept)
    return images


def resized(images: Tensor, size: Sides) -> Tensor:
    if tuple(images.shape[2:]) == size:
        return images.clone()  # Dense again, in the layout that it had.
    return functional.interpolate(images.float(), size, mode="bicubic", antialias=True).to(images.dtype)


def set_input_size(model: nn.Module, size: Sides, shares: Shares = WHOLE) -> None:
    """`shares` is how much of its present view the model goes on seeing."""
    if hook := _hook(model):
        height, width = hook.shown[hook.size]
        hook.size, hook.shown = size, hook.shown | {size: (height * shares[0], width * shares[1])}
    else:
        model.register_forward_pre_hook(_Resize(size, {size: shares}), with_kwargs=True)


def input_size(model: nn.Module) -> Sides | None:
    """None for a model whose input was never made smaller."""
    return hook.size if (hook := _hook(model)) else None


def shares_seen(model: nn.Module, sides: Sequence[int] = ()) -> Shares:
    """How much the model looks at, of the height and width of an image with these sides, or of the first."""
    return hook.shares_of(sides) if (hook := _hook(model)) else WHOLE


def as_taken(model: nn.Module, inputs: Inputs) -> Inputs:
    """The inputs at the size that the model works on, which is how it is served."""
    return map_tensors(hook.fitted, inputs) if (hook := _hook(model)) else inputs


def _hook(model: nn.Module) -> _Resize | None:
    return next((hook for hook in model._forward_pre_hooks.values() if isinstance(hook, _Resize)), None)
