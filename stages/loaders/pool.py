"""A pool of a loader's samples in one shape, on which options are priced and files are calibrated."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from infoprune.forward.inputs import Inputs, fitted_to, formed, named, rows
from infoprune.forward.padding import MASK
from infoprune.runs.records import InputTensor, Preprocessing, Signature

from ..data.images.preprocessing import fitted
from ..data.splits import Reader, Samples, Split
from .scan import Sample, Scan

Shapes = tuple[tuple[int, ...], ...]


def signature_of(scans: list[Scan]) -> Signature:
    """With the shapes of the training sample of median size, at which the model is timed."""
    sample, seen = scans[0].pool[0].inputs, sum((each.shapes for each in scans), Counter[Shapes]())
    ordered = sorted(scans[0].shapes, key=_size)
    halfway = np.cumsum([scans[0].shapes[each] for each in ordered]) * 2 >= scans[0].walk.samples
    usual = ordered[halfway.argmax()]
    other = min(seen, key=lambda shapes: (shapes == usual, _size(shapes)))
    tensors = []
    for number, (name, tensor) in enumerate(named(sample).items()):
        sizes = zip(*(shapes[number] for shapes in seen), strict=True)
        free = tuple(axis for axis, each in enumerate(sizes, 1) if len({*each}) > 1)
        dtype = str(tensor.dtype).removeprefix("torch.")
        tensors.append(InputTensor(name, usual[number], dtype, free, other[number] if free else ()))
    return Signature(tuple(tensors), isinstance(sample, Mapping))


def _size(shapes: Shapes) -> tuple[int, Shapes]:
    return sum(int(np.prod(each)) for each in shapes), shapes


@dataclass(eq=False)
class Pool(Samples[Any]):
    tensors: dict[str, Tensor]
    whole: str  # The fingerprint of all the loader's batches.
    normalised = True

    def __len__(self) -> int:
        return len(next(iter(self.tensors.values())))

    def fingerprint(self) -> str:
        return self.whole

    def open(self, preprocessing: Preprocessing | Signature, cache: Path, device: torch.device) -> Reader:
        def read(positions: np.ndarray, _key: object) -> Inputs:
            chosen = {name: each[positions] for name, each in self.tensors.items()}
            if isinstance(preprocessing, Preprocessing):
                return fitted(chosen["images"], preprocessing)
            return rows(formed(chosen, preprocessing), 0, len(positions))

        return Reader(read, False, lambda positions: positions.tolist())


def pooled_split(samples: list[Sample], signature: Signature, fingerprint: str) -> Split:
    """A lone tensor is cut or filled to the usual shape. Several are only filled, as one may hold lengths."""
    tensors = {}
    for described in signature.tensors:
        own = [named(each.inputs)[described.name] for each in samples]
        largest = np.max([each.shape[1:] for each in own], 0).astype(int).tolist() if described.free else ()
        shape = largest if largest and len(signature.tensors) > 1 else described.shape
        if described.name == MASK and len(shape) == 1:
            own = [functional.pad(each, (0, shape[0] - each.shape[1])) for each in own]
        tensors[described.name] = torch.cat([fitted_to(each, shape) for each in own])
    pool = Pool(tensors, fingerprint)
    pool.lengths = tensors[MASK].ne(0).sum(1).numpy() if signature.padded else None
    return Split.with_targets(pool, (each.label for each in samples))
