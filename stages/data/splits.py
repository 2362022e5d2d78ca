"""What every data format is read into."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from infoprune.errors import InputError
from infoprune.saved.records import Preprocessing

from ..workers.seeds import Key

MAX_ARCHIVE_BYTES = 16 * 2**30  # Unpacked: an archive has to fit in memory.

# Gives the images at these positions at the model's size, as uint8 pixels or ready floats.
Read = Callable[[np.ndarray, Key], Tensor]


def digests_of(images: Tensor) -> list[int]:
    hashes = (hashlib.blake2b(each.tobytes(), digest_size=7) for each in images.detach().cpu().numpy())
    return [int.from_bytes(each.digest()) for each in hashes]


@dataclass(frozen=True)
class Reader:
    read: Read
    streams: bool  # Whether reading is slow enough to deserve loader processes.
    digests: Callable[[np.ndarray], list[int]]  # Equal for images that are the same.

    @classmethod
    def resident(cls, pixels: Tensor, device: torch.device) -> "Reader":
        """Images that stay in memory: the GPU's, if they take at most a quarter of what is free."""
        if device.type == "cuda" and pixels.nbytes <= torch.cuda.mem_get_info(device)[0] // 4:
            pixels = pixels.to(device)
        return cls(lambda rows, _key: pixels[rows], False, lambda rows: digests_of(pixels[rows]))


class Images(ABC):
    """A numbered collection of images, not yet decoded."""

    normalised = False  # Floats that go to the model as they are.

    @abstractmethod
    def __len__(self) -> int: ...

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
        if len(images) != len(labels):
            raise InputError(f"There are {len(images):,} images but {len(labels):,} labels.")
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
    numbered: bool = False  # The labels were numbers, and the classes are those that occur.

    @property
    def any_images(self) -> Images:
        return next(iter(self.splits.values())).images
