"""From decoded pixels to what the model takes."""

from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor, nn

from infoprune.forward.resizing import WHOLE, input_size, shares_seen
from infoprune.runs.records import Preprocessing, Resize, Signature
from infoprune.sources.resizing import hub_resized

MAX_SIDE = 4096
_GREY = (0.299, 0.587, 0.114)
Taken = TypeVar("Taken", Preprocessing, Preprocessing | Signature)


def taken_by(model: nn.Module, whole: Taken) -> Taken:
    """The part of that view which a model with a smaller input looks at, at the size that it takes."""
    size = input_size(model)
    if size is None or isinstance(whole, Signature) or size == whole.size:
        return whole
    shares = shares_seen(model, whole.size)
    view = _shrunk(whole, (round(size[0] / shares[0]), round(size[1] / shares[1])))
    if shares == WHOLE:
        return view
    # `crop` alone would pass over an image that has the smaller size by chance, and cannot follow a stretch.
    plain = Resize(view.size, "shortest" if view.crop else "exact", "torchvision")
    resize = view.resize or scaled(plain, view.size, view.size, view.crop and min(1, view.crop))
    return replace(view, size=size, crop=view.crop and view.crop * max(shares), resize=resize)


def _shrunk(whole: Preprocessing, size: tuple[int, int]) -> Preprocessing:
    if size == whole.size:
        return whole
    if whole.resize:
        return replace(whole, size=size, resize=scaled(whole.resize, whole.size, size, whole.crop))
    return replace(whole, size=size, interpolation="bicubic")  # As a shrunk model resizes in training.


def scaled(resize: Resize, old: tuple[int, int], new: tuple[int, int], crop: float | None) -> Resize:
    height, width = (
        int(side / (crop or was / to) + 1e-6) for side, was, to in zip(new, old, resize.to, strict=True)
    )
    oblong = resize.mode == "shortest" and height != width
    return replace(resize, to=(height, width), mode="cover" if oblong else resize.mode)


def fitted(images: Tensor, wanted: Preprocessing) -> Tensor:
    """Bring a batch to the model's size and channels."""
    if images.shape[1] == 3 and len(wanted.mean) == 1:
        grey = (images * torch.tensor(_GREY, device=images.device)[:, None, None]).sum(1, keepdim=True)
        images = grey if images.is_floating_point() else grey.round().to(torch.uint8)
    images = images.flip(1) if wanted.bgr else images
    if wanted.resize and not images.is_floating_point():
        images = torch.stack(
            [hub_resized(each, wanted) for each in images.expand(-1, len(wanted.mean), -1, -1)]
        )
    elif tuple(images.shape[2:]) != wanted.size:
        images = _resized(images, wanted)
    return images.expand(-1, len(wanted.mean), -1, -1)


def _resized(images: Tensor, wanted: Preprocessing) -> Tensor:
    from torchvision.transforms.v2 import InterpolationMode
    from torchvision.transforms.v2 import functional as transforms

    mode = InterpolationMode.BICUBIC if wanted.interpolation == "bicubic" else InterpolationMode.BILINEAR
    if wanted.crop is None:
        stretched = transforms.resize(images, list(wanted.resize.to if wanted.resize else wanted.size), mode)
        return transforms.center_crop(stretched, list(wanted.size))
    # Cropping first gives the same view, and a long thin image is never blown up whole.
    scale = min(have / want for have, want in zip(images.shape[2:], wanted.size, strict=True))
    window = [max(1, round(side * scale * min(wanted.crop, 1))) for side in wanted.size]
    return transforms.resize(transforms.center_crop(images, window), list(wanted.size), mode)


def normalised(images: Tensor, wanted: Preprocessing) -> Tensor:
    mean, std = (
        torch.tensor(each, device=images.device)[:, None, None] for each in (wanted.mean, wanted.std)
    )
    floats = images.float() if images.is_floating_point() else images.float().div_(255)
    return (floats - mean).div_(std)
