"""Images held in an array."""

import hashlib
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from infoprune.runs.records import Preprocessing

from ...workers.seeds import Key
from ..splits import Images, Reader, digests_of
from .preprocessing import fitted
from .scale import is_centred


class ArrayImages(Images):
    """Kept at their own size; a batch is resized when it is read."""

    def __init__(self, values: np.ndarray, white: float | None = None) -> None:
        self.values, self.white = values, white
        self.normalised = not white and values.dtype.kind == "f" and is_centred(values)

    @cached_property
    def pixels(self) -> Tensor:
        dtype = np.uint8 if self.values.dtype == np.uint8 else np.float32
        return torch.from_numpy(np.require(self.values, dtype, ["C", "W"]))

    def deep_values(self) -> list[np.ndarray]:
        return [] if self.normalised or self.values.dtype == np.uint8 else [self.values]

    def scaled(self, white: float) -> "ArrayImages":
        if self.values.dtype == np.uint8:
            return self
        shares = self.values.astype(np.float32) / np.float32(white)
        levels = _levels(shares)
        has_8_bits = np.allclose(levels, shares * 255, rtol=0, atol=1e-3)
        return ArrayImages(levels) if has_8_bits else ArrayImages(shares, white)

    def __len__(self) -> int:
        return len(self.values)

    def shape(self) -> tuple[int, int, int]:
        _, channels, height, width = self.values.shape
        return channels, height, width

    def fingerprint(self) -> str:
        pixels = self.pixels.numpy()
        return hashlib.sha256((_levels(pixels) if self.white else pixels).data).hexdigest() + str(
            self.shape()
        )

    def open(self, preprocessing: Preprocessing, cache: Path, device: torch.device) -> Reader:
        if preprocessing.resize:  # Hubs resize on the CPU, which would keep a GPU waiting.
            read = partial(_read, self.pixels, preprocessing)
            return Reader(read, device.type != "cpu", lambda rows: digests_of(self.pixels[rows]))
        resident = Reader.resident(self.pixels, device)
        return replace(resident, read=lambda rows, key: fitted(resident.read(rows, key), preprocessing))


def _levels(shares: np.ndarray) -> np.ndarray:
    return (shares * 255).round().clip(0, 255).astype(np.uint8)


def _read(pixels: Tensor, preprocessing: Preprocessing, rows: np.ndarray, _key: Key) -> Tensor:
    return fitted(pixels[rows], preprocessing)


def channels_first(images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        return images[:, None]
    return images.transpose(0, 3, 1, 2) if images.shape[3] < images.shape[1] else images
