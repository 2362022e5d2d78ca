"""From decoded pixels to what the model takes."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

MAX_SIDE = 4096
_GREY = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Preprocessing:
    size: tuple[int, int]
    mean: tuple[float, ...]  # One per channel.
    std: tuple[float, ...]
    crop: float | None = 1.0  # The share of the image that the centre crop spans; None stretches.
    interpolation: str = "bilinear"

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.mean), *self.size

    def fit(self, images: Tensor) -> Tensor:
        """Bring a batch to the model's size and channels. One that has the size is not cropped."""
        if images.shape[1] == 3 and len(self.mean) == 1:
            grey = (images * torch.tensor(_GREY, device=images.device)[:, None, None]).sum(1, keepdim=True)
            images = grey if images.is_floating_point() else grey.round().to(torch.uint8)
        if tuple(images.shape[2:]) != self.size:
            images = self._resized(images)
        return images.expand(-1, len(self.mean), -1, -1)

    def _resized(self, images: Tensor) -> Tensor:
        from torchvision.transforms.v2 import InterpolationMode
        from torchvision.transforms.v2 import functional as transforms

        mode = InterpolationMode.BICUBIC if self.interpolation == "bicubic" else InterpolationMode.BILINEAR
        if self.crop is None:
            return transforms.resize(images, list(self.size), mode)
        # Cropping first gives the same view, and a long thin image is never blown up whole.
        scale = min(have / want for have, want in zip(images.shape[2:], self.size, strict=True))
        window = [max(1, round(side * scale * min(self.crop, 1))) for side in self.size]
        return transforms.resize(transforms.center_crop(images, window), list(self.size), mode)

    def normalise(self, images: Tensor) -> Tensor:
        mean, std = (
            torch.tensor(each, device=images.device)[:, None, None] for each in (self.mean, self.std)
        )
        scaled = images.float() if images.is_floating_point() else images.float().div_(255)
        return (scaled - mean).div_(std)


def shift_limits(size: tuple[int, int]) -> tuple[int, int]:
    return size[0] // 8, size[1] // 8


def augmented(images: Tensor, moves: Tensor) -> Tensor:
    """Shift each image by its row of `moves` (down, right, mirror), filling with zeros."""
    height, width = images.shape[2:]
    down, right = shift_limits((height, width))
    padded = functional.pad(images, (right, right, down, down))
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    rows = torch.arange(len(images), device=images.device)
    shifted = windows[rows, :, down - moves[:, 0], right - moves[:, 1]]
    return torch.where(moves[:, 2, None, None, None].bool(), shifted.flip(3), shifted)
