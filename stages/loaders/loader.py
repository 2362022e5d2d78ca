"""Fetching a user's batches, so that each depends on its key alone and not on what was fetched before."""

import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from infoprune.errors import InputError, users_code
from infoprune.forward.whole import swapped

from ..workers.seeds import Key, generator, globals_restored, seed_globals
from ..workers.signals import exit_with_parent

_ENDED = object()


def start_loader(number: int, then: Any = None) -> None:
    exit_with_parent()
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)  # Signals to the run's process group must not end it before the checkpoint.
    if then:
        then(number)


@dataclass(frozen=True)
class Indexed:
    """A `DataLoader` over a `Dataset`. An entry of a plan is a batch's indices."""

    loader: DataLoader
    left_out: frozenset[Any] = frozenset()

    def plan(self, key: Key) -> list[Any]:
        loader = self.loader
        with globals_restored():
            seed_globals(*key)
            entries = list(
                _for_epoch(loader.sampler if loader.batch_sampler is None else loader.batch_sampler, key)
            )
        if not self.left_out:
            return entries
        return self.rebatched([each for entry in entries for each in entry if each not in self.left_out])

    def rebatched(self, indices: Sequence[Any], size: int | None = None) -> list[Any]:
        """Into batches of about one size: a last one of one sample would break BatchNorm."""
        number = -(-len(indices) // (size or self.loader.batch_size or 1))
        return [indices[len(indices) * n // number : len(indices) * (n + 1) // number] for n in range(number)]

    def fetch(self, key: Key, entries: Iterable[tuple[int, Any]]) -> Iterator[Any]:
        """`entries` are numbered by their place in the plan."""
        own = self.loader
        source = _Batches(own.dataset, own.collate_fn, own.batch_sampler is not None, key)
        if not own.num_workers:
            return map(source.__getitem__, entries)
        return iter(
            DataLoader(
                source,
                batch_size=None,
                sampler=entries,
                num_workers=own.num_workers,
                collate_fn=_as_it_is,
                pin_memory=own.pin_memory,
                worker_init_fn=partial(start_loader, then=own.worker_init_fn),
                multiprocessing_context=own.multiprocessing_context,
                generator=torch.Generator(),  # Or it would draw from the global one.
            )
        )


@dataclass
class _Batches(Dataset):
    dataset: Any
    collate: Any
    is_batched: bool
    key: Key

    def __getitem__(self, numbered: tuple[int, Any]) -> Any:
        number, entry = numbered
        with globals_restored():
            seed_globals(*self.key, number)
            if not self.is_batched:
                return self.collate(self.dataset[entry])
            several = getattr(self.dataset, "__getitems__", None)
            return self.collate(several(entry) if several else [self.dataset[each] for each in entry])


def _as_it_is(batch: Any) -> Any:
    return batch


@dataclass(frozen=True)
class Streamed:
    """Any other iterable. An entry of a plan is a position, which is reached by passing over the others."""

    batches: Iterable[Any]
    length: int | None = None  # Once it has been walked.

    def plan(self, key: Key) -> Any:
        return count() if self.length is None else list(range(self.length))

    def fetch(self, key: Key, entries: Iterable[tuple[int, Any]]) -> Iterator[Any]:
        with globals_restored():
            seed_globals(*key)
            source = _for_epoch(self.batches, key)
            batches, reached = iter(source), 0
        for _, position in entries:
            while reached <= position:
                with globals_restored():
                    seed_globals(*key, reached)
                    batch, reached = next(batches, _ENDED), reached + 1
                if batch is _ENDED and self.length and reached > 1:  # This epoch is shorter than the first.
                    batches, reached = iter(source), reached - 1
                    position, reached = position - reached, 0
                elif batch is _ENDED:
                    return
            yield batch


def _for_epoch(source: Any, key: Key) -> Any:
    """A copy of a sampler or loader with this epoch's randomness, and with every worker's samples."""
    if not hasattr(source, "__dict__"):
        return source
    source, seed = copy.copy(source), int(generator(*key).integers(2**31))
    own = vars(source)
    if isinstance(own.get("generator"), torch.Generator):
        own["generator"] = torch.Generator().manual_seed(seed)
    if isinstance(source, DistributedSampler):
        size = len(own["dataset"])
        own.update(num_replicas=1, rank=0, num_samples=size, total_size=size)
    if isinstance(source, DataLoader):
        own.update(persistent_workers=False, worker_init_fn=partial(start_loader, then=source.worker_init_fn))
    for name in ("sampler", "batch_sampler", "dataset" if isinstance(source, DataLoader) else ""):
        if own.get(name) is not None:
            own[name] = _for_epoch(own[name], key)
    if hasattr(source, "set_epoch"):
        source.set_epoch(key[-1])
    return source


def loader_for(given: Any, role: str) -> Indexed | Streamed:
    if not isinstance(given, Iterable) or isinstance(given, (Iterator, str, os.PathLike, Tensor)):
        raise InputError(
            f"With a Task, the {role} data must be a DataLoader, a Dataset, or an iterable of batches that "
            f"can be walked again, such as a list. It is a {type(given).__name__}."
        )
    return Indexed(given) if isinstance(given, DataLoader) and is_indexed(given) else Streamed(given)


def is_indexed(given: Any) -> bool:
    return type(given).__iter__ is DataLoader.__iter__ and not isinstance(given.dataset, IterableDataset)


@dataclass(frozen=True)
class Walk:
    """Batches on the device, which can be walked again and are the same each time."""

    loader: Indexed | Streamed
    key: Key  # Its last number is the epoch.
    entries: Sequence[tuple[int, Any]] = field(repr=False)
    role: str
    device: torch.device
    samples: int = 0
    workers: int = 1
    pieces: Sequence[tuple[int, Any]] = field(default=(), repr=False)  # The same samples in smaller batches.

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Any]:
        with users_code(f"Reading the {self.role} data"):
            for batch in self.loader.fetch(self.key, self.entries):
                # Always a copy: the user's loss may pop the labels from a batch that comes again.
                yield swapped(batch, lambda tensor: tensor.to(self.device, non_blocking=True))

    def parts(self, number: int) -> list["Walk"]:
        """Dealt in turn, since held-out batches are often sorted."""
        entries = self.pieces or self.entries
        return [replace(self, entries=entries[first::number]) for first in range(number)]

    def epoch(self, key: Key, positions: Sequence[int]) -> "Walk":
        """The batches at these positions of the epoch with this key. Too short a plan starts again."""
        plan = self.loader.plan(key) if isinstance(self.loader, Indexed) else range(max(positions) + 1)
        return replace(self, key=key, entries=[(each, plan[each % len(plan)]) for each in positions])
