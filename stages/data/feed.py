"""Batches of normalised images on the device."""

import multiprocessing
import os
import pickle
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from infoprune.errors import InputError, first_line
from infoprune.forward.inputs import Inputs, in_layout, map_tensors
from infoprune.saved.records import Preprocessing

from ..workers.process import usable_cores
from ..workers.seeds import Key
from ..workers.signals import exit_with_parent
from .images.preprocessing import augmented, normalised
from .images.views import viewed
from .splits import Images, Read, Reader, Split

T = TypeVar("T")
_ROOM = 1.4  # Views are cut from a copy this much larger, so that few are blurred by enlarging.
MAIN_GUARD = (
    'Loader processes import your script anew, so call infoprune under `if __name__ == "__main__":` and '
    "define the Dataset outside any function. Or pass loader_workers=0."
)


class Order(NamedTuple):
    """A batch to fetch."""

    positions: np.ndarray  # In the split.
    moves: np.ndarray | None = None  # For `augmented`.
    key: Key = ()  # Seeds a Dataset's own random transforms.
    views: np.ndarray | None = None  # For `viewed`.
    blend: float = 0.0  # If set, the second half of the images is mixed into the first by this share.


class Blended(NamedTuple):
    """The labels of images that are each a mix of two."""

    first: Tensor
    second: Tensor
    share: float  # The second's.


@dataclass
class Feed:
    split: Split
    reader: Reader
    preprocessing: Preprocessing
    device: torch.device
    loader_workers: int
    cache: Path

    def __len__(self) -> int:
        return len(self.split)

    @property
    def labels(self) -> np.ndarray:
        return self.split.labels

    def digests(self) -> list[int]:
        rows = self.split.rows
        return [
            each
            for start in range(0, len(rows), 256)
            for each in self.reader.digests(rows[start : start + 256])
        ]

    def example(self) -> Inputs:
        return torch.zeros(1, *self.preprocessing.shape, device=self.device)

    def at(self, preprocessing: Preprocessing) -> "Feed":
        """The same images, prepared in another way."""
        if preprocessing == self.preprocessing:
            return self
        reader = self.split.images.open(preprocessing, self.cache, self.device)
        return replace(self, reader=reader, preprocessing=preprocessing)

    @cached_property
    def roomy(self) -> Reader:
        """Gives the images uncropped and, where they have the pixels for it, larger than the model takes."""
        own, shape = self.preprocessing, self.split.images.shape()
        if self.split.images.normalised or (shape and min(shape[1:]) <= min(own.size)):
            return self.reader
        size = round(_ROOM * own.size[0]), round(_ROOM * own.size[1])
        return self.at(replace(own, size=size, crop=own.crop and 1.0, resize=None)).reader

    def batches(
        self,
        orders: Iterable[Order],
        layout: torch.memory_format = torch.contiguous_format,
        reader: Reader | None = None,
    ) -> Iterator[tuple[Inputs, Tensor | Blended]]:
        reader = reader or self.reader
        source = _Batches(reader.read, self.split.rows, self.split.labels)
        fetched: Iterable[_Fetched | InputError] = map(source.__getitem__, orders)
        if reader.streams and self.loader_workers:
            fetched = DataLoader(
                source,
                batch_size=None,
                sampler=orders,
                num_workers=self.loader_workers,
                pin_memory=self.device.type == "cuda",
                worker_init_fn=_start_loader,
                generator=torch.Generator(),  # Or it would draw from the global one.
            )
        for batch in _explaining_loader_faults(fetched):
            if isinstance(batch, InputError):
                raise batch
            yield self._prepared(
                map_tensors(lambda part: part.to(self.device, non_blocking=True), batch), layout
            )

    def batch(self, positions: np.ndarray) -> tuple[Inputs, Tensor]:
        pixels = self.reader.read(self.split.rows[positions], ()).to(self.device)
        images = in_layout(normalised(pixels, self.preprocessing), torch.contiguous_format)
        return images, torch.from_numpy(self.labels[positions])

    def _prepared(self, batch: "_Fetched", layout: torch.memory_format) -> tuple[Inputs, Tensor | Blended]:
        pixels = batch.pixels if batch.moves is None else augmented(batch.pixels, batch.moves)
        pixels = pixels if batch.views is None else viewed(pixels, batch.views, self.preprocessing.size)
        images = normalised(pixels, self.preprocessing)
        if not batch.blend:
            return in_layout(images, layout), batch.labels
        (own, other), (first, second) = images.chunk(2), batch.labels.chunk(2)
        return in_layout(own.lerp(other, batch.blend), layout), Blended(first, second, batch.blend)


class _Fetched(NamedTuple):
    pixels: Tensor
    labels: Tensor
    moves: Tensor | None
    views: Tensor | None
    blend: float


@dataclass
class _Batches(Dataset):
    read: Read
    rows: np.ndarray
    labels: np.ndarray

    def __getitem__(self, order: Order) -> _Fetched | InputError:
        try:
            pixels = self.read(self.rows[order.positions], order.key)
        except InputError as error:
            return error  # Raised in a loader process, it would arrive wrapped in a traceback.
        moves, views = (
            None if each is None else torch.from_numpy(each) for each in (order.moves, order.views)
        )
        return _Fetched(pixels, torch.from_numpy(self.labels[order.positions]), moves, views, order.blend)


def _explaining_loader_faults(batches: Iterable[T]) -> Iterator[T]:
    try:
        yield from batches
    except (RuntimeError, OSError, AttributeError, pickle.PicklingError) as error:
        starting = re.search("exited unexpectedly|Broken pipe|pickle|local object", str(error))
        if not starting or multiprocessing.get_start_method() == "fork":
            raise
        raise InputError(f"A loader process could not start ({first_line(error)}). {MAIN_GUARD}") from error


def _start_loader(_number: int) -> None:
    exit_with_parent()
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)  # Signals to the run's process group must not end it before the checkpoint.


def open_feeds(
    splits: dict[str, Split],
    preprocessing: Preprocessing,
    cache: Path,
    device: torch.device,
    loader_workers: int | None,
) -> dict[str, Feed]:
    if loader_workers is None:
        loader_workers = min(8, max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1))
    readers: dict[Images, Reader] = {}
    feeds = {}
    for name, split in splits.items():
        images = split.images
        channels = (images.shape() or (3,))[0]
        if (
            channels != len(preprocessing.mean)
            and channels != 1
            and (channels, len(preprocessing.mean)) != (3, 1)
        ):
            raise InputError(
                f"The {name} images have {channels} channels; the model takes {len(preprocessing.mean)}."
            )
        if images not in readers:
            readers[images] = images.open(preprocessing, cache, device)
        feeds[name] = Feed(split, readers[images], preprocessing, device, loader_workers, cache)
    _check_scales(feeds)
    return feeds


def _check_scales(feeds: dict[str, Feed]) -> None:
    """Ready floats go to the model as they are, so nothing else would notice."""
    spreads = {
        name: float(feed.batch(np.arange(len(feed))[:: 1 + len(feed) // 32])[0].std())
        for name, feed in feeds.items()
        if feed.split.images.normalised
    }
    if spreads and max(spreads.values()) > 10 * min(spreads.values()):
        found = ", ".join(f"{spread:.3g} in {name}" for name, spread in spreads.items())
        raise InputError(f"The splits are scaled differently: their values spread by {found}. Use one scale.")
