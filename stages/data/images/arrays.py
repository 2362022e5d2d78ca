"""Images held in an array."""

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from infoprune.runs.records import Preprocessing

from ...workers.seeds import Key
from ..splits import Images, Reader, digests_of
from .preprocessing import fitted


class ArrayImages(Images):
    """Kept at their own size; a batch is resized when it is read."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))
        self.normalised = self.pixels.is_floating_point()

    def __len__(self) -> int:
        return len(self.pixels)

    def shape(self) -> tuple[int, int, int]:
        _, channels, height, width = self.pixels.shape
        return channels, height, width

    def fingerprint(self) -> str:
        return hashlib.sha256(self.pixels.numpy().data).hexdigest() + str(self.shape())

    def open(self, preprocessing: Preprocessing, cache: Path, device: torch.device) -> Reader:
        if preprocessing.resize:  # Hubs resize on the CPU, which would keep a GPU waiting.
            read = partial(_read, self.pixels, preprocessing)
            return Reader(read, device.type != "cpu", lambda rows: digests_of(self.pixels[rows]))
        resident = Reader.resident(self.pixels, device)
        return replace(resident, read=lambda rows, key: fitted(resident.read(rows, key), preprocessing))


def _read(pixels: Tensor, preprocessing: Preprocessing, rows: np.ndarray, _key: Key) -> Tensor:
    return fitted(pixels[rows], preprocessing)


def channels_first(images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        return images[:, None]
    return images.transpose(0, 3, 1, 2) if images.shape[3] < images.shape[1] else images
