"""A hub's resize and crop, pixel for pixel."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..runs.records import Preprocessing, Resize

_LONGEST_RATIO = 32  # A thinner image loses its ends first, or it would be blown up whole.


def hub_resized(image: Tensor, wanted: Preprocessing) -> Tensor:
    """From uint8 `[channels, height, width]` on the CPU, to `wanted.size`."""
    resize = wanted.resize
    assert resize
    if resize.mode in ("shortest", "cover") and max(image.shape[1:]) > _LONGEST_RATIO * min(image.shape[1:]):
        window = [min(side, _LONGEST_RATIO * min(image.shape[1:])) for side in image.shape[1:]]
        image = _centre(image, (window[0], window[1]), resize, (0,))
    height, width = (max(1, side) for side in _resized_size(*image.shape[1:], resize=resize))
    if resize.library == "pillow":
        way = Image.Resampling[wanted.interpolation.upper()]
        planes = [np.asarray(Image.fromarray(plane).resize((width, height), way)) for plane in image.numpy()]
        image = torch.from_numpy(np.stack(planes))
    else:
        from torchvision.transforms.v2 import InterpolationMode, functional

        mode = InterpolationMode(wanted.interpolation.replace("nearest", "nearest-exact"))
        image = functional.resize(image, [height, width], mode)
    fill = tuple(round(255 * each) for each in wanted.mean) if resize.mode == "contain" else (0,)
    return _centre(image, wanted.size, resize, fill)


def _resized_size(*size: int, resize: Resize) -> list[int]:
    if resize.mode == "exact":
        return list(resize.to)
    if resize.mode == "shortest":
        return [int(resize.to[0] * side / min(size)) for side in size]
    ratios = [have / want for have, want in zip(size, resize.to, strict=True)]
    return [round(side / (min(ratios) if resize.mode == "cover" else max(ratios))) for side in size]


def _centre(image: Tensor, size: tuple[int, int], resize: Resize, fill: tuple[int, ...]) -> Tensor:
    result = torch.tensor(fill, dtype=torch.uint8)[:, None, None].expand(len(image), *size).clone()
    sources, targets = [], []
    for have, want in zip(image.shape[1:], size, strict=True):
        spare, shared = max(0, have - want), min(have, want)
        start, margin = round(spare / 2) if resize.offset == "nearest" else spare // 2, (want - shared) // 2
        sources.append(slice(start, start + shared))
        targets.append(slice(margin, margin + shared))
    result[:, *targets] = image[:, *sources]
    return result
