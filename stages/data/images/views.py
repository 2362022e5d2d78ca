"""Random views of photos: a window of each, at the model's size, perhaps mirrored, lighter or darker."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

LEAST_AREA, NEARLY_WHOLE = 0.35, 0.8
_WIDEST = 4 / 3
_BRIGHTNESS = 0.25


def draw_views(count: int, mirror: bool, rng: np.random.Generator, least_area: float) -> np.ndarray:
    """A row for each view: width, height, and centre across and down, on a scale from −1 to 1; and light."""
    area, aspect = rng.uniform(least_area, 1, count), _WIDEST ** rng.uniform(-1, 1, count)
    sides = np.sqrt(np.stack([area * aspect, area / aspect], 1)).clip(max=1)
    centres = rng.uniform(-1, 1, (count, 2)) * (1 - sides)
    if mirror:
        sides[:, 0] *= rng.choice((-1, 1), count)
    light = 1 + rng.uniform(-_BRIGHTNESS, _BRIGHTNESS, (count, 1))
    return np.concatenate([sides, centres, light], 1).astype(np.float32)


def viewed(images: Tensor, views: Tensor, size: tuple[int, int]) -> Tensor:
    """From uint8 pixels or ready floats, to floats of this size. Pixels come out between 0 and 1."""
    windows = torch.cat([views[:, :2].diag_embed(), views[:, 2:4, None]], 2)
    grid = functional.affine_grid(windows, [*images.shape[:2], *size], align_corners=False)
    seen = functional.grid_sample(images.float(), grid, padding_mode="border", align_corners=False)
    if images.is_floating_point():
        return seen
    return seen.mul_(views[:, 4, None, None, None] / 255).clamp_(max=1)
