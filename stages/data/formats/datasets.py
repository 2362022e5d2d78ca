"""A user's `Dataset`, read through its own transforms."""

import copy
import hashlib
import inspect
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import IterableDataset, Subset, TensorDataset

from infoprune.errors import InputError
from infoprune.runs.records import Preprocessing
from infoprune.structure.graph import record_graph

from ...workers.seeds import Key
from ..images.files import pixels_of
from ..images.preprocessing import fitted
from ..images.scale import on_scale
from ..labels import Wanted, unlabelled
from ..splits import Data, Images, Reader, digest_of, digests_of
from ..targets import Given, with_labels
from .tensors import LABEL_KEYS, DatasetTensors, Items, is_one_value, parts_of

_IMAGE_KEYS = ("pixel_values", "image")


def read_dataset(
    dataset: Any,
    role: str,
    model: nn.Module | None = None,
    wanted: Wanted = Wanted(),  # noqa: B008
) -> Data:
    """Read `dataset` as the split `role`. `model` tells whether its items are images."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__") or not len(dataset):
        raise InputError(
            f"The {role} data must be a path, a name, or a non-empty Dataset that can be indexed; "
            f"got {type(dataset).__name__}."
        )
    is_raw, base = wanted.reads == "raw", _base(dataset)[0]
    is_image = _holds_image(Items(dataset, lambda item: item).batch([0])[0], model, is_raw)
    samples = DatasetImages(dataset) if is_image else DatasetTensors(dataset, is_raw)
    if wanted.reads == "none" or all(label is None for label in samples.labels):
        return unlabelled({role: samples})
    names = None if getattr(base, "target_transform", None) else getattr(base, "classes", None)
    return with_labels(Given({role: (samples, samples.labels)}, "The Dataset", names), wanted)


def _base(dataset: Any) -> tuple[Any, np.ndarray]:
    """Find the data set under any `Subset`s, and the rows that they take of it."""
    if not isinstance(dataset, Subset):
        return dataset, np.arange(len(dataset))
    base, rows = _base(dataset.dataset)
    return base, rows[np.asarray(dataset.indices)]


def _holds_image(item: Any, model: nn.Module | None, is_raw: bool) -> bool:
    """Whether the model takes one image from this item. What follows an image's label is ignored."""
    taken = inspect.signature(model.forward).parameters if model else {}
    if isinstance(item, Mapping):
        return any(key in item for key in _IMAGE_KEYS) and len({*item} & {*taken} - {*LABEL_KEYS}) < 2
    first, *rest = item if isinstance(item, (tuple, list)) else [item]
    more = [each for each in taken.values() if each.kind is each.POSITIONAL_OR_KEYWORD][1:]
    if more and rest[is_raw:] and (more[0].default is more[0].empty or not is_one_value(rest[0])):
        return False
    if isinstance(first, (Image.Image, Mapping, tuple)):
        return isinstance(first, Image.Image)
    if np.ndim(first) != 2 or model is None or any(isinstance(each, nn.Conv2d) for each in model.modules()):
        return np.ndim(first) in (2, 3)
    try:  # Two axes are a grey image, unless the model cannot take one.
        return len(record_graph(model, torch.zeros(1, 1, *np.shape(first))).output.shape) <= 2
    except InputError:
        return False


def _image_and_label(item: Any) -> tuple[Tensor, Any, bool]:
    """Give an item's image, its label, and whether the image is floats that are ready for the model."""
    image, label = item[:2] if isinstance(item, (tuple, list)) and len(item) > 1 else parts_of(item)
    image = next(image[key] for key in _IMAGE_KEYS if key in image) if isinstance(image, dict) else image
    if isinstance(image, Image.Image):
        return pixels_of(image), label, False
    pixels = torch.as_tensor(image).detach().cpu()
    pixels, is_ready = pixels[None] if pixels.ndim == 2 else pixels, pixels.is_floating_point()
    if pixels.ndim != 3:
        raise ValueError(f"its shape is {tuple(pixels.shape)}, which is no image's")
    pixels = pixels if is_ready or pixels.dtype == torch.uint8 else pixels.float()
    return pixels.permute(2, 0, 1) if pixels.shape[2] <= 4 < len(pixels) else pixels, label, is_ready


class DatasetImages(Images):
    def __init__(self, dataset: Any) -> None:
        self.items, (self.base, self.rows) = Items(dataset, _image_and_label), _base(dataset)
        self.step = max(1, len(dataset) // 64)
        self.spread, self.some_labels, ready = zip(
            *self.items.batch(range(0, len(dataset), self.step)), strict=True
        )
        self.normalised = ready[0]

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def labels(self) -> Any:
        """Those that the data set lists, if they hold for a spread of its items. Otherwise all are read."""
        if not getattr(self.base, "target_transform", None):
            with suppress(AttributeError, LookupError, TypeError, ValueError, RuntimeError):
                listed = np.asarray(self.base.targets)[self.rows]
                if listed[:: self.step].tolist() == [np.asarray(each).item() for each in self.some_labels]:
                    return listed
        return self.items.scan(lambda _, item: item[1])

    def shape(self) -> tuple[int, int, int] | None:
        sizes = {(each.shape[1], each.shape[2]) for each in self.spread}
        return (max(map(len, self.spread)), *sizes.pop()) if len(sizes) == 1 else None

    def deep_values(self) -> list[np.ndarray]:
        return [each.numpy() for each in self.spread if each.is_floating_point() and not self.normalised]

    def scaled(self, white: float) -> "DatasetImages":
        other = copy.copy(self)
        other.white, other.normalised = white, False
        return other

    def fingerprint(self) -> str:
        dataset, digest = self.items.dataset, hashlib.sha256()
        for images in dataset.tensors[:1] if type(dataset) is TensorDataset else self.spread:
            digest.update(images.detach().cpu().float().contiguous().numpy().data)
        return digest.hexdigest()

    def open(self, preprocessing: Preprocessing, cache: Path, device: torch.device) -> Reader:
        read = partial(self._read, preprocessing)
        return Reader(read, self.items.streams, lambda rows: [self._digests[row] for row in rows])

    def _read(self, preprocessing: Preprocessing, rows: np.ndarray, key: Key) -> Tensor:
        images = (
            each if self.normalised else on_scale(each, self.white)
            for each, *_ in self.items.batch(rows, key)
        )
        return torch.cat([fitted(each[None], preprocessing) for each in images])

    @cached_property
    def _digests(self) -> list[int]:
        """An `ImageFolder`'s come from its files, since the splits' transforms differ."""
        from torchvision.datasets import ImageFolder

        if type(self.base).__getitem__ is ImageFolder.__getitem__:
            return [digest_of(Path(self.base.samples[row][0]).read_bytes()) for row in self.rows]
        return self.items.scan(lambda _, item: digests_of(item[0][None])[0], key=(0,))
