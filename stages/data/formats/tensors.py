"""The items of a user's `Dataset`, and those that are no single image: signals, volumes, several tensors."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import TensorDataset

from infoprune.errors import InputError, first_line, raise_if_out_of_memory
from infoprune.forward.inputs import Inputs, formed, named, tensors_in
from infoprune.runs.records import InputTensor, Signature

from ...console import progress
from ...workers.seeds import Key, globals_restored, seed_globals
from ..splits import Reader, Samples, digest_of

LABEL_KEYS = ("label", "labels", "target")


@dataclass(frozen=True)
class Items:
    dataset: Any
    parse: Callable[[Any], Any]  # From an item to its inputs and its label or None.

    def get(self, row: int, key: Key) -> Any:
        """Read one. `key` seeds its random transforms, so it does not depend on who reads it, or when."""
        seed_globals(*key)
        try:
            return self.parse(self.dataset[row])
        except Exception as error:  # The user's own code ran here, and may raise anything.
            raise_if_out_of_memory(error)
            raise InputError(f"Item {row} of the Dataset cannot be read ({first_line(error)}).") from error

    def batch(self, rows: Any, key: Key = ()) -> list[Any]:
        with globals_restored():
            return [self.get(int(row), (*key, int(row))) for row in rows]

    def scan(self, keep: Callable[[int, Any], Any], key: Key | None = None) -> list[Any]:
        """Read all, and keep something of each. With a `key`, all get the same random transforms."""
        with globals_restored(), progress("Reading samples", len(self.dataset), "sample") as bar:
            bar.iterable = range(len(self.dataset))
            return [keep(row, self.get(row, key or (row,))) for row in bar]

    @property
    def streams(self) -> bool:
        return not isinstance(getattr(self.dataset, "dataset", self.dataset), (TensorDataset, list))


def parts_of(item: Any, is_raw: bool = False) -> tuple[Any, Any]:
    """Split an item into inputs and label. A tuple's last part is one if it is one value, or `is_raw`."""
    if isinstance(item, Mapping):
        label = next((item[key] for key in LABEL_KEYS if key in item), None)
        return {key: value for key, value in item.items() if key not in LABEL_KEYS}, label
    if not isinstance(item, (tuple, list)):
        return item, None
    has_label = len(item) > 1 and (is_raw or is_one_value(item[-1]))
    inputs = item[: len(item) - has_label]
    inputs = inputs[0] if len(inputs) == 1 else inputs
    return tuple(inputs) if isinstance(inputs, list) else inputs, item[-1] if has_label else None


def is_one_value(value: Any) -> bool:
    return not isinstance(value, (Image.Image, Mapping, tuple)) and np.prod(np.shape(value)) == 1


def _batch_of_one(is_raw: bool, item: Any) -> tuple[Inputs, Any]:
    def batched(value: Any) -> Tensor:
        tensor = torch.as_tensor(value).detach().cpu()[None]
        return tensor.float() if tensor.is_floating_point() else tensor

    inputs, label = parts_of(item, is_raw)
    if isinstance(inputs, Mapping):
        return {name: batched(each) for name, each in inputs.items()}, label
    return tuple(map(batched, inputs)) if isinstance(inputs, tuple) else batched(inputs), label


def _signature(inputs: Inputs) -> Signature:
    tensors = (
        InputTensor(name, tuple(each.shape[1:]), str(each.dtype).removeprefix("torch."))
        for name, each in named(inputs).items()
    )
    return Signature(tuple(tensors), isinstance(inputs, Mapping))


class DatasetTensors(Samples[Signature]):
    """Each item is read once at the start, so that a wrong one is named before any work."""

    normalised = True

    def __init__(self, dataset: Any, is_raw: bool) -> None:
        self.items = Items(dataset, partial(_batch_of_one, is_raw))
        self.signature = _signature(self.items.batch([0])[0][0])
        self.digests, self.labels = zip(*self.items.scan(self._checked), strict=True)

    def __len__(self) -> int:
        return len(self.digests)

    def fingerprint(self) -> str:
        return hashlib.sha256(np.array(self.digests, "<i8").tobytes()).hexdigest()

    def open(self, preprocessing: Signature, cache: Path, device: torch.device) -> Reader:
        self._check(preprocessing, "Another split")
        return Reader(self._read, self.items.streams, lambda rows: [self.digests[row] for row in rows])

    def _read(self, rows: np.ndarray, key: Key) -> Inputs:
        items = [named(inputs) for inputs, _ in self.items.batch(rows, key)]
        return formed({name: torch.cat([each[name] for each in items]) for name in items[0]}, self.signature)

    def _checked(self, row: int, item: tuple[Inputs, Any]) -> tuple[int, Any]:
        self._check(_signature(item[0]), f"Item {row} of the Dataset")
        return digest_of(b"".join(each.numpy().tobytes() for each in tensors_in(item[0]))), item[1]

    def _check(self, other: Signature, what: str) -> None:
        if other != self.signature:
            found, first = (
                ", ".join(f"{each.name} {each.dtype} {list(each.shape)}" for each in signature.tensors)
                for signature in (other, self.signature)
            )
            raise InputError(f"{what} has {found}, against {first}. Pad all samples to one shape.")
