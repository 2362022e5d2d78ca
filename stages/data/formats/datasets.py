"""A user's `Dataset`, read through its own transforms."""

import hashlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import IterableDataset, Subset, TensorDataset

from infoprune.errors import InputError, first_line, raise_if_out_of_memory
from infoprune.runs.records import Preprocessing

from ...console import progress
from ...workers.seeds import Key, globals_restored, seed_globals
from ..images.files import pixels_of
from ..images.preprocessing import fitted
from ..labels import labelled, unlabelled
from ..splits import Data, Images, Reader, digests_of
from .tensors import IMAGE_KEYS, holds_images, parts_of, read_tensors

_SAMPLED = 64
_MOST_COMPARED = 20_000  # Looking for the same image in two splits has to read each.


def _item(dataset: Any, row: int, key: Key) -> tuple[Tensor, Any]:
    """Random transforms are seeded per image, so no image depends on who reads it, or when."""
    seed_globals(*key, row)
    try:
        item = dataset[row]
        image, label = item[:2] if isinstance(item, (tuple, list)) and len(item) > 1 else parts_of(item)
        image = next(image[key] for key in IMAGE_KEYS if key in image) if isinstance(image, dict) else image
        label = label.cpu() if isinstance(label, Tensor) else label
        if np.asarray(label).size != 1:
            raise ValueError("its label must be one class, not a vector")
        if isinstance(image, Image.Image):
            return pixels_of(image), label
        pixels = torch.as_tensor(image).detach().cpu()
    except Exception as error:
        raise_if_out_of_memory(error)
        raise InputError(
            f"Item {row} of the Dataset is no (image, label) pair ({first_line(error)})."
        ) from error
    pixels = pixels[None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or not (pixels.is_floating_point() or pixels.dtype == torch.uint8):
        raise InputError(
            f"Item {row} of the Dataset is {pixels.dtype} {tuple(pixels.shape)}, which is no image."
        )
    return pixels.permute(2, 0, 1) if pixels.shape[2] <= 4 < len(pixels) else pixels, label


def _read_items(dataset: Any, preprocessing: Preprocessing, rows: np.ndarray, key: Key) -> Tensor:
    with globals_restored():
        return torch.cat([fitted(_item(dataset, int(row), key)[0][None], preprocessing) for row in rows])


class DatasetImages(Images):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        rows = range(0, len(dataset), max(1, len(dataset) // _SAMPLED))
        with globals_restored():
            self.sample = {row: _item(dataset, row, ()) for row in rows}
        self.normalised = self.sample[0][0].is_floating_point()

    def __len__(self) -> int:
        return len(self.dataset)

    def shape(self) -> tuple[int, int, int] | None:
        shapes = [image.shape for image, _ in self.sample.values()]
        return (
            (max(shapes)[0], shapes[0][1], shapes[0][2]) if len({each[1:] for each in shapes}) == 1 else None
        )

    def fingerprint(self) -> str:
        tensors = self.dataset.tensors[:1] if type(self.dataset) is TensorDataset else []
        digest = hashlib.sha256()
        for images in tensors or [image for image, _ in self.sample.values()]:
            digest.update(images.detach().cpu().float().contiguous().numpy().data)
        return digest.hexdigest()

    def open(self, preprocessing: Preprocessing, cache: Path, device: torch.device) -> Reader:
        in_memory = isinstance(getattr(self.dataset, "dataset", self.dataset), (TensorDataset, list))
        read = partial(_read_items, self.dataset, preprocessing)
        return Reader(
            read,
            not in_memory,
            lambda rows: [
                digests_of(read(np.array([row]), ()).float())[0] for row in rows if row < _MOST_COMPARED
            ],
        )


def read_dataset(dataset: Any, role: str, model: nn.Module | None = None) -> Data:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__") or not len(dataset):
        raise InputError(
            f"The {role} data must be a path, a name, or a non-empty Dataset that can be indexed; "
            f"got {type(dataset).__name__}."
        )
    if not holds_images(dataset, model):
        return read_tensors(dataset, role)
    images = DatasetImages(dataset)
    if all(label is None for _, label in images.sample.values()):
        return unlabelled({role: images})
    labels = _listed_labels(dataset)
    if labels is None or any(
        labels[row] != np.asarray(label).item() for row, (_, label) in images.sample.items()
    ):
        found = []
        with globals_restored(), progress("Reading labels", len(dataset), "image") as bar:
            for row in range(len(dataset)):
                found.append(np.asarray(_item(dataset, row, ())[1]).item())
                bar.update()
        labels = np.array(found)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    names = None if getattr(dataset, "target_transform", None) else getattr(dataset, "classes", None)
    return labelled({role: (images, labels)}, "The Dataset", names)


def _listed_labels(dataset: Any) -> np.ndarray | None:
    """The labels, if they can be had without reading every image."""
    if isinstance(dataset, Subset):
        labels = _listed_labels(dataset.dataset)
        return None if labels is None else labels[np.asarray(dataset.indices)]
    listed = dataset.tensors[1].cpu() if type(dataset) is TensorDataset else getattr(dataset, "targets", None)
    usable = listed is not None and not getattr(dataset, "target_transform", None)
    return np.asarray(listed) if usable and np.shape(listed) == (len(dataset),) else None  # type: ignore[arg-type]
