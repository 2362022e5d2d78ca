"""What every data format is read into."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from infoprune.errors import InputError
from infoprune.forward.inputs import Inputs
from infoprune.runs.records import Preprocessing

from ..workers.seeds import Key

# Gives the samples at these positions. Images have the model's size, as uint8 pixels or floats.
Read = Callable[[np.ndarray, Key], Inputs]
Taken = TypeVar("Taken")  # The record of what a model takes.
# The target of a query with a passage, or for an embedder, of either alone. NaN is no relevance.
JUDGEMENT = np.dtype([("query", "<i8"), ("relevance", "<f8"), ("is_query", "?")])
NO_TOKEN = -1
RANKING = ("rank", "match-order")


@dataclass(frozen=True)
class Tagged:
    """The target of a text with a tag for each word."""

    tags: np.ndarray
    starts: np.ndarray  # Each word's first token, or NO_TOKEN.

    @classmethod
    def in_order(cls, tags: np.ndarray) -> "Tagged":
        return cls(tags, np.arange(len(tags)))

    @staticmethod
    def joined(texts: Iterable["Tagged"]) -> np.ndarray:
        """Give three rows: the text, the first token and the tag of each word that has a token."""
        rows = np.hstack(
            [(np.full(len(each.tags), n), each.starts, each.tags) for n, each in enumerate(texts)]
        )
        return rows[:, rows[1] != NO_TOKEN]


def digest_of(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest())


def digests_of(images: Tensor) -> list[int]:
    images = images.float() if images.is_floating_point() else images
    return [digest_of(each.tobytes()) for each in images.detach().cpu().numpy()]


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


class Samples(ABC, Generic[Taken]):
    """A numbered collection, not yet decoded."""

    normalised = False  # They go to the model as they are.
    lengths: np.ndarray | None = None  # Of texts, in tokens.
    white: float | None = None  # If set, pixels are read as floats, divided by this.

    @abstractmethod
    def __len__(self) -> int: ...

    def shape(self) -> tuple[int, int, int] | None:
        """Channels, height and width, if they are images of one size."""
        return None

    def deep_values(self) -> list[np.ndarray]:
        """Give pixels that have more than 8 bits, as they are stored: all, or a spread of them."""
        return []

    def scaled(self, white: float) -> "Samples[Taken]":
        return self

    def describe(self, row: int) -> str:
        """What a person would know the sample by."""
        return f"number {row}"

    @abstractmethod
    def fingerprint(self) -> str:
        """Follows the content, not where it is kept."""

    @abstractmethod
    def open(self, preprocessing: Taken, cache: Path, device: torch.device) -> Reader: ...


Images = Samples[Preprocessing]


@dataclass(frozen=True)
class Split:
    samples: Samples[Any]
    labels: np.ndarray  # Class numbers; all 0 where there are no classes.
    rows: np.ndarray  # Positions in `samples`.
    targets: np.ndarray | None = None  # For each row, a label that is no class: any object, or an array.

    @classmethod
    def whole(cls, samples: Samples[Any], labels: np.ndarray) -> "Split":
        if len(samples) != len(labels):
            raise InputError(f"There are {len(samples):,} samples but {len(labels):,} labels.")
        return cls(samples, np.asarray(labels, dtype=np.int64), np.arange(len(labels)))

    @classmethod
    def with_targets(cls, samples: Samples[Any], targets: Iterable[Any]) -> "Split":
        kept = np.fromiter(targets, object)
        return replace(cls.whole(samples, np.zeros(len(kept))), targets=kept)

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, chosen: np.ndarray) -> "Split":
        targets = None if self.targets is None else self.targets[chosen]
        return replace(self, labels=self.labels[chosen], rows=self.rows[chosen], targets=targets)

    @property
    def class_numbers(self) -> np.ndarray:
        """Each use of a class: as a sample's, as one of its labels or scores, or as a word's tag."""
        if self.targets is None:
            return self.labels
        if self.targets.ndim == 2:
            return np.nonzero(self.targets.astype(bool) | (self.targets.dtype != bool))[1]
        return np.concatenate([each.tags for each in self.targets])

    def renumbered(self, places: np.ndarray, count: int) -> "Split":
        """Give each class its place among `count` others; -1 is for one that is not used."""
        if self.targets is None:
            return replace(self, labels=places[self.labels])
        if self.targets.ndim == 1:
            tagged = (replace(each, tags=places[each.tags]) for each in self.targets)
            return replace(self, targets=np.fromiter(tagged, object))
        columns = np.zeros((len(self), count + 1), self.targets.dtype)
        np.add.at(columns.T, places, self.targets.T)
        return replace(self, targets=columns[:, :count])

    def fingerprint(self) -> str:
        numbers = np.concatenate([self.labels, self.rows]).astype("<i8")
        targets = b"" if self.targets is None else self.targets.tobytes()
        if self.targets is not None and self.targets.dtype == object:
            targets = json.dumps(self.targets, default=_as_plain).encode()
        return hashlib.sha256(self.samples.fingerprint().encode() + numbers.tobytes() + targets).hexdigest()


def _as_plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "__dict__", None) or repr(value)


@dataclass(frozen=True)
class Data:
    classes: list[str]  # Empty if there are no labels; they are then all 0.
    splits: dict[str, Split]  # Under "train", "val" and "test".
    val_is_cut: bool = False  # Taken from the training images.
    numbered: bool = False  # The labels were numbers, and the classes are those that occur.
    is_listed: bool = False  # The user has listed the classes.
    task: str | None = None  # The built-in one that the targets are for, if they are no classes.

    @property
    def has_labels(self) -> bool:
        has_targets = any(each.targets is not None for each in self.splits.values())
        return bool(self.classes) or (has_targets and self.task != "match-order")

    @property
    def any_samples(self) -> Samples[Any]:
        return next(iter(self.splits.values())).samples

    @property
    def any_targets(self) -> np.ndarray:
        """The training split's labels as a task takes them, or with no such split another's."""
        split = self.splits.get("train") or next(iter(self.splits.values()))
        return split.labels if split.targets is None else split.targets

    def without_labels(self) -> "Data":
        zeros = {
            name: replace(each, labels=each.labels * 0, targets=None) for name, each in self.splits.items()
        }
        return Data([], zeros)
