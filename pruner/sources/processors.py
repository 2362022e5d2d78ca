"""A Hugging Face image processor's settings, as our preprocessing."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from ..runs.records import Preprocessing, Resize
from .resizing import hub_resized

_CHECKED_SIZES = ((203, 331), (310, 249), (200, 334))
_CONVNEXT_STRETCHES_FROM = 384


def preprocessing_of(processor: Any) -> dict[str, Any] | None:
    """Read what a processor declares. None if that does not give its pixels exactly."""
    given, family = processor.to_dict(), type(processor).__name__.partition("ImageProcessor")[0]
    is_fast = getattr(processor, "backend", None) == "torchvision" or getattr(processor, "is_fast", False)
    interpolation = Image.Resampling(int(given.get("resample", 2))).name.lower()
    known = _scaling(given) | {
        "interpolation": interpolation,
        "bgr": bool(given.get("do_flip_channel_order")),
    }
    if not given.get("do_resize") and not given.get("do_center_crop"):  # Images keep their own size.
        return known if _is_exact(processor, known) else None
    stated = given.get("size") or {}
    edge, share = stated.get("shortest_edge"), given.get("crop_pct")
    size: Any = (edge, edge) if edge else (stated.get("height"), stated.get("width"))
    if not all(size):
        return None
    if family == "ConvNext" and size[0] >= _CONVNEXT_STRETCHES_FROM:
        edge = share = None
    to = (int(size[0] / share), int(size[1] / share)) if share else size
    to = (int(256 / 224 * edge),) * 2 if family == "Levit" and edge else to
    mode: Any = "shortest" if edge or (share and size[0] == size[1]) else "exact"
    if given.get("do_center_crop"):
        size = (given["crop_size"]["height"], given["crop_size"]["width"])
    resize = Resize(to, mode, "torchvision" if is_fast else "pillow", "down")
    known |= {"size": size, "resize": resize, "crop": None if mode == "exact" else min(1.0, size[0] / to[0])}
    return known if _is_exact(processor, known) else None


def _scaling(given: dict[str, Any]) -> dict[str, Any]:
    """The mean and deviation that do all of a processor's arithmetic, on pixels from 0 to 1."""
    mean, std = np.zeros(3), np.ones(3)
    if given.get("do_normalize"):
        mean, std = np.resize(given["image_mean"], 3), np.resize(given["image_std"], 3)
    mean = mean + bool(given.get("rescale_offset") and given.get("do_rescale"))
    std = std * given["image_std"] if given.get("include_top") else std  # EfficientNet divides twice.
    white = round(255 * (given["rescale_factor"] if given.get("do_rescale") else 1), 9)
    return {"mean": tuple((mean / white).tolist()), "std": tuple((std / white).tolist())}


def _is_exact(processor: Any, known: dict[str, Any]) -> bool:
    for size in _CHECKED_SIZES:
        noise = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
        wanted = Preprocessing(**dict[str, Any](size=size) | known)
        ours = torch.from_numpy(noise).permute(2, 0, 1).flip([0] if wanted.bgr else [])
        ours = hub_resized(ours, wanted) if wanted.resize else ours
        theirs = processor(Image.fromarray(noise), return_tensors="pt")["pixel_values"][0]
        mean, std = (torch.tensor(each)[:, None, None] for each in (wanted.mean, wanted.std))
        if theirs.shape != ours.shape or ((theirs * std + mean) * 255 - ours).abs().max() > 0.01:
            return False
    return True
