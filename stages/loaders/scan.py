"""One pass over a user's batches, which keeps a few numbers of each sample and a pool of bounded size."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from infoprune.errors import InputError
from infoprune.forward.inputs import Inputs, map_tensors, tensors_in
from infoprune.forward.padding import mask_of

from ..console import progress
from ..data.splits import digest_of
from ..workers.seeds import Draw, generator
from .batch import class_labels
from .loader import Indexed, Walk

_POOL_BYTES = {"train": 2**27, "val": 2**24, "test": 2**24}
_POOL_SAMPLES = {"train": (32, 1024), "val": (16, 512), "test": (16, 512)}


class Sample(NamedTuple):
    inputs: Inputs  # As a batch of one.
    label: int | None
    number: int


@dataclass
class Scan:
    walk: Walk
    pool: list[Sample] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)  # Of each batch.
    digests: list[int] = field(default_factory=list)  # Of each sample's inputs.
    shapes: Counter[tuple[tuple[int, ...], ...]] = field(default_factory=Counter)  # Of each sample's tensors.
    is_padded_right: bool = True
    repeats: bool = True  # Whether the same seed gives the same batches.
    fingerprint: str = ""

    @property
    def origins(self) -> list[tuple[int, Any]]:
        """Each sample's data set and index there, which random transforms do not hide. Empty if unknown."""
        if not self.is_by_index:
            return []
        assert isinstance(self.walk.loader, Indexed)
        dataset, indices = self.walk.loader.loader.dataset, self.indices
        while isinstance(dataset, Subset):
            indices, dataset = [int(dataset.indices[each]) for each in indices], dataset.dataset
        return [(id(dataset), each) for each in indices]

    @property
    def is_by_index(self) -> bool:
        """Whether each index is a sample, and the loader's batches are only so many of them."""
        loader = self.walk.loader
        has_size = isinstance(loader, Indexed) and bool(loader.loader.batch_size)
        return has_size and [len(entry) for _, entry in self.walk.entries] == self.sizes

    @property
    def indices(self) -> list[Any]:
        return [each for _, entry in self.walk.entries for each in entry]


def scan(walk: Walk, samples_of: Callable[[Any], list[Inputs]]) -> Scan:
    """`samples_of` gives the dense inputs of each sample of a batch."""
    found, rng, heap = Scan(walk), generator(*walk.key, Draw.POOL), list[tuple[float, Sample]]()
    batches, room = list[bytes](), 0
    with progress(f"Reading the {walk.role} data", None, "batch") as bar:
        for batch in walk:
            samples, labels = samples_of(batch), class_labels(batch)
            has_labels = labels is not None and len(labels) == len(samples)
            for row, inputs in enumerate(samples):
                tensors, number = list(tensors_in(inputs)), len(found.digests)
                found.digests.append(_digest(inputs))
                found.shapes[tuple(tuple(each.shape[1:]) for each in tensors)] += 1
                if (mask := mask_of(inputs)) is not None:
                    found.is_padded_right &= bool(mask[0, : int(mask.sum())].all())
                fewest, most = _POOL_SAMPLES[walk.role]
                room = room or np.clip(
                    _POOL_BYTES[walk.role] // sum(each.nbytes for each in tensors), fewest, most
                )
                # The samples with the highest random numbers stay: a loader may be sorted.
                if (priority := rng.random()) > (heap[0][0] if len(heap) == room else -1):
                    label = int(labels[row]) if labels is not None and has_labels else None
                    sample = Sample(map_tensors(lambda each: each.cpu().clone(), inputs), label, number)
                    (heapq.heappushpop if len(heap) == room else heapq.heappush)(heap, (priority, sample))
            found.sizes.append(len(samples))
            batches.append(_batch_digest(batch))
            bar.update()
    if not found.digests:
        raise InputError(f"The {walk.role} data gives no batches.")
    if not isinstance(walk.loader, Indexed):
        loader = replace(walk.loader, length=len(batches))
        walk = replace(walk, loader=loader, entries=list(enumerate(range(len(batches)))))
    found.walk, found.pool = replace(walk, samples=len(found.digests)), [each for _, each in sorted(heap)]
    first = found.walk.epoch(walk.key, range(min(2, len(batches)))) if walk.role == "train" else walk
    found.repeats = list(map(_batch_digest, islice(first, 2))) == batches[:2]
    found.fingerprint = hashlib.sha256(b"".join(batches)).hexdigest() if found.repeats else "not repeatable"
    return found


def _digest(inputs: Inputs) -> int:
    """Equal for copies, however their batches are padded."""
    mask = mask_of(inputs)
    tensors = (
        each[mask] if mask is not None and each.shape[:2] == mask.shape else each
        for each in tensors_in(inputs)
    )
    return digest_of(b"".join(_content(_without_last_zeros(each)) for each in tensors))


def _without_last_zeros(tensor: Tensor) -> Tensor:
    if not tensor.numel() or tensor.flatten()[-1] != 0 or not len(places := tensor.nonzero()):
        return tensor
    return tensor[tuple(slice(end + 1) for end in places.amax(0).tolist())]


def _batch_digest(batch: Any) -> bytes:
    return hashlib.sha256(b"".join(map(_content, tensors_in(batch)))).digest()


def _content(tensor: Tensor) -> bytes:
    values = tensor.detach().as_subclass(Tensor).cpu().contiguous()
    return str(values.shape).encode() + values.flatten().view(torch.uint8).numpy().tobytes()
