"""A user's `Dataset` of what is no single image: signals, volumes, or several tensors for each sample."""

import hashlib
import inspect
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from infoprune.errors import InputError, first_line, raise_if_out_of_memory
from infoprune.forward.inputs import Inputs, formed, named, tensors_in
from infoprune.runs.records import InputTensor, Signature
from infoprune.structure.graph import record_graph

from ...console import progress
from ...workers.seeds import Key, globals_restored, seed_globals
from ..labels import labelled, unlabelled
from ..splits import Data, Reader, Samples

_LABEL_KEYS = ("label", "labels", "target")
IMAGE_KEYS = ("pixel_values", "image")


def parts_of(item: Any) -> tuple[Any, Any]:
    """An item's inputs, and its label or None. In a tuple, a single value that comes last is the label."""
    if isinstance(item, Mapping):
        label = next((item[key] for key in _LABEL_KEYS if key in item), None)
        return {key: value for key, value in item.items() if key not in _LABEL_KEYS}, label
    if not isinstance(item, (tuple, list)):
        return item, None
    has_label = len(item) > 1 and _is_label(item[-1])
    inputs = item[: len(item) - has_label]
    inputs = inputs[0] if len(inputs) == 1 else inputs
    return tuple(inputs) if isinstance(inputs, list) else inputs, item[-1] if has_label else None


def _is_label(value: Any) -> bool:
    return not isinstance(value, (Image.Image, Mapping, tuple)) and np.prod(np.shape(value)) == 1


def holds_images(dataset: Any, model: nn.Module | None) -> bool:
    """Whether the model takes one image from each item. What follows an image's label is ignored."""
    try:
        with globals_restored():
            item = dataset[0]
    except Exception as error:  # The user's own code ran here, and may raise anything.
        raise_if_out_of_memory(error)
        raise InputError(f"Item 0 of the Dataset cannot be read ({first_line(error)}).") from error
    taken = inspect.signature(model.forward).parameters if model else {}
    if isinstance(item, Mapping):
        return any(key in item for key in IMAGE_KEYS) and len({*item} & {*taken} - {*_LABEL_KEYS}) < 2
    first, *rest = item if isinstance(item, (tuple, list)) else [item]
    named = [each for each in taken.values() if each.kind is each.POSITIONAL_OR_KEYWORD]
    needs_more = any(each.default is each.empty for each in named[1:])
    return _is_image(first, model) and not (rest and (needs_more or (named[1:] and not _is_label(rest[0]))))


def _is_image(value: Any, model: nn.Module | None) -> bool:
    """Two axes are a grey image, unless the model cannot take one."""
    if isinstance(value, (Image.Image, Mapping, tuple)):
        return isinstance(value, Image.Image)
    if np.ndim(value) != 2 or model is None or any(isinstance(each, nn.Conv2d) for each in model.modules()):
        return np.ndim(value) in (2, 3)
    try:
        return len(record_graph(model, torch.zeros(1, 1, *np.shape(value))).output.shape) <= 2
    except InputError:
        return False


def _item(dataset: Any, row: int, key: Key) -> tuple[Inputs, Any]:
    """As a batch of one. Random transforms are seeded per sample."""

    def batched(value: Any) -> Tensor:
        tensor = torch.as_tensor(value).detach().cpu()[None]
        return tensor.float() if tensor.is_floating_point() else tensor

    seed_globals(*key, row)
    try:
        inputs, label = parts_of(dataset[row])
        label = (
            None if label is None else np.asarray(label.cpu() if isinstance(label, Tensor) else label).item()
        )
        if isinstance(inputs, Mapping):
            return {name: batched(each) for name, each in inputs.items()}, label
        return tuple(map(batched, inputs)) if isinstance(inputs, tuple) else batched(inputs), label
    except Exception as error:
        raise_if_out_of_memory(error)
        raise InputError(
            f"Item {row} of the Dataset must be tensors with at most one class ({first_line(error)})."
        ) from error


def _signature(inputs: Inputs) -> Signature:
    tensors = (
        InputTensor(name, tuple(each.shape[1:]), str(each.dtype).removeprefix("torch."))
        for name, each in named(inputs).items()
    )
    return Signature(tuple(tensors), isinstance(inputs, Mapping))


def _read_items(dataset: Any, taken: Signature, rows: np.ndarray, key: Key) -> Inputs:
    with globals_restored():
        items = [named(_item(dataset, int(row), key)[0]) for row in rows]
    return formed({name: torch.cat([each[name] for each in items]) for name in items[0]}, taken)


class DatasetTensors(Samples[Signature]):
    """Each item is read once at the start, so that a wrong one is named before any work."""

    normalised = True

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.labels, self.digests = dataset, list[Any](), list[int]()
        with globals_restored(), progress("Reading samples", len(dataset), "sample") as bar:
            self.signature = _signature(_item(dataset, 0, ())[0])
            for row in range(len(dataset)):
                inputs, label = _item(dataset, row, ())
                self._check(_signature(inputs), f"Item {row} of the Dataset")
                content = b"".join(each.numpy().tobytes() for each in tensors_in(inputs))
                self.digests.append(int.from_bytes(hashlib.blake2b(content, digest_size=7).digest()))
                self.labels.append(label)
                bar.update()

    def __len__(self) -> int:
        return len(self.dataset)

    def fingerprint(self) -> str:
        return hashlib.sha256(np.array(self.digests, "<i8").tobytes()).hexdigest()

    def open(self, preprocessing: Signature, cache: Path, device: torch.device) -> Reader:
        self._check(preprocessing, "Another split")
        in_memory = isinstance(getattr(self.dataset, "dataset", self.dataset), (TensorDataset, list))
        read = partial(_read_items, self.dataset, preprocessing)
        return Reader(read, not in_memory, lambda rows: [self.digests[row] for row in rows])

    def _check(self, other: Signature, what: str) -> None:
        if other != self.signature:
            found, first = (
                ", ".join(f"{each.name} {each.dtype} {list(each.shape)}" for each in signature.tensors)
                for signature in (other, self.signature)
            )
            raise InputError(f"{what} has {found}, against {first}. Pad all samples to one shape.")


def read_tensors(dataset: Any, role: str) -> Data:
    samples = DatasetTensors(dataset)
    if all(label is None for label in samples.labels):
        return unlabelled({role: samples})
    if None in samples.labels:
        raise InputError(f"Item {samples.labels.index(None)} of the Dataset has no label, and others have.")
    return labelled(
        {role: (samples, np.array(samples.labels))}, "The Dataset", getattr(dataset, "classes", None)
    )
