"""Batches on the device, as the model takes them."""

import multiprocessing
import os
import pickle
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from infoprune.errors import InputError, first_line
from infoprune.forward.inputs import Inputs, example_of, in_layout, map_tensors
from infoprune.runs.records import Preprocessing, Signature

from ..loaders.loader import Walk, start_loader
from ..workers.process import usable_cores
from ..workers.seeds import Key
from .images.preprocessing import normalised
from .images.views import shifted, zoomed
from .splits import Read, Reader, Samples, Split

T = TypeVar("T")
_ROOM = 1.4  # Views are cut from a copy this much larger, so that few are blurred by enlarging.
_USUAL_CROP = 0.875  # A model that sees less than this of an image is trained on less of it too.
MAIN_GUARD = (
    'Loader processes import your script anew, so call infoprune under `if __name__ == "__main__":` and '
    "define the Dataset outside any function. Or pass loader_workers=0."
)


class Order(NamedTuple):
    """A batch to fetch."""

    positions: np.ndarray  # In the split.
    moves: np.ndarray | None = None  # For `shifted`.
    key: Key = ()  # Seeds a Dataset's own random transforms.
    views: np.ndarray | None = None  # For `zoomed`.
    blend: float = 0.0  # If set, the second half of the images is mixed into the first by this share.


class Blended(NamedTuple):
    """The labels of images that are each a mix of two."""

    first: Any
    second: Any
    share: float  # The second's.


@dataclass
class Feed:
    split: Split
    reader: Reader
    preprocessing: Preprocessing | Signature
    device: torch.device
    loader_workers: int
    cache: Path
    walk: Walk | None = None  # The user's own batches. The split is then a pool of their samples.

    def __len__(self) -> int:
        return len(self.split)

    @property
    def count(self) -> int:
        """All the samples, also those that are not in a pool."""
        return self.walk.samples if self.walk else len(self)

    @property
    def labels(self) -> np.ndarray:
        return self.split.labels

    @property
    def targets(self) -> np.ndarray:
        """The labels as the task takes them."""
        return self.split.labels if self.split.targets is None else self.split.targets

    @property
    def lengths(self) -> np.ndarray | None:
        """Of texts, in tokens."""
        lengths = self.split.samples.lengths
        return None if lengths is None else lengths[self.split.rows]

    @property
    def image_size(self) -> tuple[int, int] | None:
        return self.preprocessing.size if isinstance(self.preprocessing, Preprocessing) else None

    def by_length(self, positions: np.ndarray) -> np.ndarray:
        """The order of these positions in which neighbours need the least padding."""
        lengths = self.lengths
        return np.arange(len(positions)) if lengths is None else np.argsort(lengths[positions], kind="stable")

    def digests(self) -> np.ndarray:
        """Give a number for each sample, which only its copies share."""
        parts = np.array_split(self.split.rows, 1 + len(self) // 256)
        return np.array([each for rows in parts for each in self.reader.digests(rows)], np.int64)

    def example(self) -> Inputs:
        return example_of(self.preprocessing, self.device)

    def at(self, preprocessing: Preprocessing | Signature) -> "Feed":
        """The same images, prepared in another way."""
        if preprocessing == self.preprocessing:
            return self
        reader = self.split.samples.open(preprocessing, self.cache, self.device)
        return replace(self, reader=reader, preprocessing=preprocessing)

    @cached_property
    def with_margin(self) -> Reader:
        """Gives the images with a margin and, if they have the pixels, larger than the model takes."""
        own, shape = self.preprocessing, self.split.samples.shape()
        assert isinstance(own, Preprocessing)
        if self.split.samples.normalised or (shape and min(shape[1:]) <= min(own.size)):
            return self.reader
        size = round(_ROOM * own.size[0]), round(_ROOM * own.size[1])
        crop = own.crop and min(1.0, own.crop / _USUAL_CROP)
        return self.at(replace(own, size=size, crop=crop, resize=None)).reader

    def batches(
        self,
        orders: Iterable[Order],
        layout: torch.memory_format = torch.contiguous_format,
        reader: Reader | None = None,
    ) -> Iterator[tuple[Inputs, Any]]:
        reader = reader or self.reader
        source = _Batches(reader.read, self.split.rows)
        fetched: Iterable[Any] = map(source.__getitem__, orders)
        if reader.streams and self.loader_workers:
            fetched = DataLoader(
                source,
                batch_size=None,
                sampler=orders,
                collate_fn=list,  # Or it would make tensors of the order's arrays.
                num_workers=self.loader_workers,
                pin_memory=self.device.type == "cuda",
                worker_init_fn=start_loader,
                generator=torch.Generator(),  # Or it would draw from the global one.
            )
        for order, inputs in _explaining_loader_faults(fetched):
            if isinstance(inputs, InputError):
                raise inputs
            yield self._prepared(order, tuple(inputs) if isinstance(inputs, list) else inputs, layout)

    def batch(self, positions: np.ndarray, shifts: np.ndarray | None = None) -> tuple[Inputs, Tensor]:
        """Give these samples, and on the CPU their class numbers."""
        inputs, _ = self._prepared(Order(positions, shifts), self.reader.read(self.split.rows[positions], ()))
        return inputs, torch.from_numpy(self.labels[positions])

    def _prepared(
        self, order: Order, inputs: Any, layout: torch.memory_format = torch.contiguous_format
    ) -> tuple[Inputs, Any]:
        inputs = map_tensors(lambda each: each.to(self.device, non_blocking=True), inputs)
        labels: Any = self.targets[order.positions]
        labels = torch.from_numpy(labels).to(self.device) if self.split.targets is None else labels
        if isinstance(self.preprocessing, Signature):
            return in_layout(inputs, layout), labels
        if order.moves is not None:
            inputs = shifted(inputs, order.moves)
        if order.views is not None:
            inputs = zoomed(inputs, order.views, self.preprocessing.size, not self.split.samples.normalised)
        images = normalised(inputs, self.preprocessing)
        if not order.blend:
            return in_layout(images, layout), labels
        own, other = images.chunk(2)
        first, second = labels[: len(own)], labels[len(own) :]
        return in_layout(own.lerp(other, order.blend), layout), Blended(first, second, order.blend)


@dataclass
class _Batches(Dataset):
    read: Read
    rows: np.ndarray

    def __getitem__(self, order: Order) -> tuple[Order, Inputs | InputError]:
        try:
            return order, self.read(self.rows[order.positions], order.key)
        except InputError as error:
            return order, error  # Raised in a loader process, it would arrive wrapped in a traceback.


def _explaining_loader_faults(batches: Iterable[T]) -> Iterator[T]:
    try:
        yield from batches
    except (RuntimeError, OSError, AttributeError, pickle.PicklingError) as error:
        starting = re.search("exited unexpectedly|Broken pipe|pickle|local object", str(error))
        if not starting or multiprocessing.get_start_method() == "fork":
            raise
        raise InputError(f"A loader process could not start ({first_line(error)}). {MAIN_GUARD}") from error


def open_feeds(
    splits: dict[str, Split],
    preprocessing: Preprocessing | Signature,
    cache: Path,
    device: torch.device,
    loader_workers: int | None,
) -> dict[str, Feed]:
    if loader_workers is None:
        loader_workers = min(8, max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1))
    readers: dict[Samples, Reader] = {}
    feeds = {}
    for name, split in splits.items():
        if isinstance(preprocessing, Preprocessing):
            given, taken = (split.samples.shape() or (3,))[0], len(preprocessing.mean)
            if given not in (taken, 1) and (given, taken) != (3, 1):
                raise InputError(f"The {name} images have {given} channels; the model takes {taken}.")
        if split.samples not in readers:
            readers[split.samples] = split.samples.open(preprocessing, cache, device)
        feeds[name] = Feed(split, readers[split.samples], preprocessing, device, loader_workers, cache)
    _check_scales(feeds)
    return feeds


def _check_scales(feeds: dict[str, Feed]) -> None:
    """Ready floats go to the model as they are, so nothing else would notice."""
    spreads = {
        name: float(feed.batch(np.arange(len(feed))[:: 1 + len(feed) // 32])[0].std())
        for name, feed in feeds.items()
        if feed.image_size and feed.split.samples.normalised
    }
    if spreads and max(spreads.values()) > 10 * min(spreads.values()):
        found = ", ".join(f"{spread:.3g} in {name}" for name, spread in spreads.items())
        raise InputError(f"The splits are scaled differently: their values spread by {found}. Use one scale.")
