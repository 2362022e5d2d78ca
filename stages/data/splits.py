"""What every data format is read into."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from infoprune.saved.records import Preprocessing

from ..workers.seeds import Key

MAX_ARCHIVE_BYTES = 16 * 2**30  # Unpacked: an archive has to fit in memory.

SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}

# Gives the images at these positions, as uint8 pixels or ready floats, [n, channels, height, width].
Read = Callable[[np.ndarray, Key], Tensor]


@dataclass(frozen=True)
class Reader:
    read: Read
    streams: bool  # Whether reading is slow enough to deserve loader processes.

    @classmethod
    def resident(cls, pixels: Tensor, device: torch.device) -> "Reader":
        """Images that stay in memory: the GPU's, if they take at most a quarter of what is free."""
        if device.type == "cuda" and pixels.nbytes <= torch.cuda.mem_get_info(device)[0] // 4:
            pixels = pixels.to(device)
        return cls(lambda rows, _key: pixels[rows], streams=False)


class Images(ABC):
    """A numbered collection of images, not yet decoded."""

    normalised = False  # Floats that go to the model as they are.

    @abstractmethod
    def shape(self) -> tuple[int, int, int] | None:
        """Channels, height and width, if the images have one size."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Follows the content, not where it is kept."""

    @abstractmethod
    def open(self, preprocessing: Preprocessing, cache: Path, device: torch.device) -> Reader: ...


@dataclass(frozen=True)
class Split:
    images: Images
    labels: np.ndarray
    rows: np.ndarray  # Positions in `images`.

    @classmethod
    def whole(cls, images: Images, labels: np.ndarray) -> "Split":
        return cls(images, np.asarray(labels, dtype=np.int64), np.arange(len(labels)))

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, chosen: np.ndarray) -> "Split":
        return replace(self, labels=self.labels[chosen], rows=self.rows[chosen])

    def fingerprint(self) -> str:
        numbers = np.concatenate([self.labels, self.rows]).astype("<i8")
        return hashlib.sha256(self.images.fingerprint().encode() + numbers.tobytes()).hexdigest()


@dataclass(frozen=True)
class Data:
    classes: list[str]
    splits: dict[str, Split]  # Under "train", "val" and "test".
    val_is_cut: bool = False  # Taken from the training images.

    @property
    def any_images(self) -> Images:
        return next(iter(self.splits.values())).images
