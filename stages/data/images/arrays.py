"""Images held in an array."""

import hashlib
from pathlib import Path

import numpy as np
import torch

from infoprune.saved.records import Preprocessing

from ..splits import Images, Reader


class ArrayImages(Images):
    """Kept at their own size; a batch is resized when it is read."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))
        self.normalised = self.pixels.is_floating_point()

    def shape(self) -> tuple[int, int, int]:
        _, channels, height, width = self.pixels.shape
        return channels, height, width

    def fingerprint(self) -> str:
        return hashlib.sha256(self.pixels.numpy().data).hexdigest() + str(self.shape())

    def open(self, preprocessing: Preprocessing, cache: Path, device: torch.device) -> Reader:
        return Reader.resident(self.pixels, device)


def channels_first(images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        return images[:, None]
    return images.transpose(0, 3, 1, 2) if images.shape[3] < images.shape[1] else images
