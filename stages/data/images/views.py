"""Augmentation. The draws are made apart from the pixels, so that a step sees the same on any worker."""

import numpy as np
import torch
from torch import Tensor

LEAST_AREA, NEARLY_WHOLE = 0.35, 0.8
_WIDEST = 4 / 3
_BRIGHTNESS = 0.25


def draw_shifts(count: int, size: tuple[int, int], mirror: bool, rng: np.random.Generator) -> np.ndarray:
    """Draw a row for each image: how far it moves down and right, and whether it is mirrored."""
    down, right = size[0] // 8, size[1] // 8
    return rng.integers((-down, -right, 0), (down, right, int(mirror)), (count, 3), endpoint=True)


def shifted(images: Tensor, shifts: np.ndarray) -> Tensor:
    """Move each image as `draw_shifts` says, filling with zeros."""
    from torchvision.transforms.v2.functional import crop_image, horizontal_flip_image

    moved = []
    for image, (down, right, mirror) in zip(images, shifts.tolist(), strict=True):
        image = crop_image(image, -down, -right, *image.shape[1:])
        moved.append(horizontal_flip_image(image) if mirror else image)
    return torch.stack(moved)


def draw_views(count: int, mirror: bool, rng: np.random.Generator, least_area: float) -> np.ndarray:
    """A row for each view: width, height, and centre across and down, on a scale from −1 to 1; and light."""
    area, aspect = rng.uniform(least_area, 1, count), _WIDEST ** rng.uniform(-1, 1, count)
    sides = np.sqrt(np.stack([area * aspect, area / aspect], 1)).clip(max=1)
    centres = rng.uniform(-1, 1, (count, 2)) * (1 - sides)
    if mirror:
        sides[:, 0] *= rng.choice((-1, 1), count)
    light = 1 + rng.uniform(-_BRIGHTNESS, _BRIGHTNESS, (count, 1))
    return np.concatenate([sides, centres, light], 1).astype(np.float32)


def zoomed(images: Tensor, views: np.ndarray, size: tuple[int, int], are_pixels: bool) -> Tensor:
    """Cut the windows that `draw_views` gives, as floats of this size. Only pixels change their light."""
    from torchvision.transforms.v2.functional import horizontal_flip_image, resized_crop_image, to_dtype

    whole, seen = np.array(images.shape[2:]), []
    sides = (abs(views[:, 1::-1]) * whole).round().clip(min=1)
    corners = ((1 + views[:, 3:1:-1]) * whole / 2 - sides / 2).round().clip(0, whole - sides)
    for image, window, width in zip(
        images, np.hstack([corners, sides]).astype(int), views[:, 0], strict=True
    ):
        image = resized_crop_image(image, *window.tolist(), list(size), antialias=False)
        seen.append(horizontal_flip_image(image) if width < 0 else image)
    floats = to_dtype(torch.stack(seen), scale=True)
    return (
        floats.mul_(floats.new_tensor(views[:, 4, None, None, None])).clamp_(max=1) if are_pixels else floats
    )
