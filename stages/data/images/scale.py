"""Which value is white, in pixels that have more than 8 bits."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from infoprune.errors import InputError

from ..splits import Data

_OVERSHOOT = 0.25  # Of the range: bicubic resizing and sharpening pass both of its ends.
# Each usual white, with how bright the brightest pixel must be to rule out the others.
_WHITES = {1: 0, 255: 64, 65535: 2**14}


def is_centred(values: np.ndarray) -> bool:
    """Whether floats reach so far below zero that they must be normalised already."""
    low, high = values.min(), values.max()
    return bool(low < 0 and (low < -_OVERSHOOT * high or np.mean(values < -0.02 * high) > 0.5))


def _plain_white(low: float, high: float) -> int | None:
    fits = (white for white, least in _WHITES.items() if least <= high <= white * (1 + _OVERSHOOT))
    return next(fits, None) if low >= -_OVERSHOOT * high else None


def white_of(parts: Iterable[tuple[str, np.ndarray]]) -> int | None:
    """Tell white from the range of these named values, or ask for it. None if there are no values."""
    ranges: dict[str, tuple[float, float]] = {}
    for name, values in parts:
        low, high = ranges.get(name, (np.inf, -np.inf))
        ranges[name] = min(low, float(values.min())), max(high, float(values.max()))
    if not ranges:
        return None
    found = ", ".join(f"{name} from {low:g} to {high:g}" for name, (low, high) in ranges.items())
    if len({_plain_white(*each) for each in ranges.values()} - {None}) > 1:
        raise InputError(f"The images are scaled differently: {found}. Save them all on one scale.")
    if white := _plain_white(min(low for low, _ in ranges.values()), max(top for _, top in ranges.values())):
        return white
    raise InputError(
        f"The scale of the pixels is not clear: {found}. Give a run the value of white, such as "
        "--white 4095 for 12 bits or --white 1023 for 10, or convert the images to 8 bits."
    )


def with_white(data: Data, given: float | None) -> Data:
    """Put the deep pixels of all splits on one scale."""
    deep = ((name, each) for name, split in data.splits.items() for each in split.samples.deep_values())
    if not (white := given or white_of((f"{name} ({each.dtype})", each) for name, each in deep)):
        return data
    splits = {
        name: each
        if each.samples.normalised and not given
        else replace(each, samples=each.samples.scaled(white))
        for name, each in data.splits.items()
    }
    return replace(data, splits=splits)


def on_scale(pixels: Tensor, white: float | None) -> Tensor:
    """Give one image as floats in which white is 1, or with no `white` as uint8, like those around it."""
    if pixels.dtype == torch.uint8:
        return pixels / 255 if white else pixels
    if not white:
        own = white_of([("the image", pixels.numpy())]) or 1
        return (pixels * (255 / own)).round().clamp(0, 255).to(torch.uint8)
    if not pixels.mean() <= white * (1 + _OVERSHOOT):
        raise InputError(f"Its pixels average {pixels.mean():g}, but white is {white:g}. See --white.")
    return pixels / white
