"""What a Hugging Face image processor does, learnt by showing it images.

Each model family has code of its own, which reads the same settings differently.
"""

import itertools
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..runs.records import Preprocessing, Resize
from .resizing import hub_resized

_PROBE_SIZES = ((203, 331), (310, 249))
_SAME = 0.01  # Of a level in 255.


def preprocessing_of(processor: Any) -> dict[str, Any]:
    def processed(pixels: np.ndarray) -> Tensor:
        image = Image.fromarray(pixels.astype(np.uint8))
        return processor(image, return_tensors="pt")["pixel_values"][0].double()

    def colour(*values: int) -> Tensor:
        output = processed(np.full((*_PROBE_SIZES[0], 3), values))
        return output[:, output.shape[1] // 2, output.shape[2] // 2]

    settings = processor.to_dict()
    black, white, red = colour(0, 0, 0), colour(255, 255, 255), colour(255, 0, 0)
    std = 1 / (white - black)
    probes = [np.random.default_rng(0).integers(256, size=(*size, 3)) for size in _PROBE_SIZES]
    outputs = [(processed(each) - black[:, None, None]) * std[:, None, None] * 255 for each in probes]
    known = {
        "mean": _tidied(-black * std, settings.get("image_mean")),
        "std": _tidied(std, settings.get("image_std")),
        "interpolation": Image.Resampling(int(settings.get("resample", 2))).name.lower(),
        "bgr": bool(red[-1] != black[-1]) and len(red) == 3,
    }
    if outputs[0].shape != outputs[1].shape or len(black) != 3:  # It leaves each image its own shape.
        return known
    plain = Preprocessing(size=(outputs[0].shape[1], outputs[0].shape[2]), **known)  # type: ignore[arg-type]

    def error(resize: Resize) -> float:
        images = (torch.from_numpy(each.astype(np.uint8)).permute(2, 0, 1) for each in probes)
        ours = (
            hub_resized(each.flip(0) if plain.bgr else each, replace(plain, resize=resize)) for each in images
        )
        return max(float((own - theirs).abs().mean()) for own, theirs in zip(ours, outputs, strict=True))

    fast = getattr(processor, "backend", None) == "torchvision" or type(processor).__name__.endswith("Fast")
    library = (
        "torchvision" if fast and plain.interpolation in ("nearest", "bilinear", "bicubic") else "pillow"
    )
    best = min(_ways(settings, plain.size, library), key=error)
    if error(best) > _SAME:
        warnings.warn(
            f"{type(processor).__name__} resizes in a way that infoprune only comes near: on noise, pixels "
            f"differ by {error(best):.1f} of 255. To have its pixels, pass a Dataset that applies it.",
            stacklevel=1,
        )
    crop = None if best.mode == "exact" else min(1.0, plain.size[0] / best.to[0])
    return known | {"size": plain.size, "crop": crop, "resize": best}


def _tidied(measured: Tensor, stated: Any) -> tuple[float, ...]:
    """The stated values if they are the true ones, since measuring adds rounding error."""
    values = np.resize(np.nan if stated is None else stated, len(measured))
    same = np.allclose(values, measured, atol=1e-5)
    return tuple(values.tolist() if same else (float(f"{each:.7g}") + 0.0 for each in measured.tolist()))


def _ways(settings: dict[str, Any], size: tuple[int, int], library: str) -> Iterator[Resize]:
    stated = settings.get("size") or {}
    edge = stated.get("shortest_edge")
    base = (edge, edge) if edge else (stated.get("height") or size[0], stated.get("width") or size[1])
    factors = (1 / (settings.get("crop_pct") or 1), 256 / 224)
    targets = dict.fromkeys(
        [base, size, *((int(base[0] * each + 1e-9), int(base[1] * each + 1e-9)) for each in factors)]
    )
    for way in itertools.product(targets, ("exact", "shortest"), [library], ("down", "nearest")):
        yield Resize(*way)
