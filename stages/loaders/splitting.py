"""A user's loaders as training, validation and test batches, of which no two share a sample."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from infoprune.errors import InputError
from infoprune.forward.inputs import Inputs

from ..console import warn
from ..data.config import DataConfig
from ..workers.group import Workers
from ..workers.seeds import Draw, generator
from .loader import Indexed, Streamed, Walk
from .scan import Scan, scan

_ROLES = ("train", "val", "test")
_MOST_HELD_OUT = 5000
_FEWEST_BATCHES = 16  # With fewer, an interval is needlessly wide.


def first_walk(loader: Indexed | Streamed, role: str, seed: int, workers: Workers) -> Walk:
    key = seed, Draw.LOADER, _ROLES.index(role), 0
    entries: Any = enumerate(loader.plan(key))
    return Walk(loader, key, list(entries) if isinstance(loader, Indexed) else entries, role, workers.device)


def scanned(
    loaders: dict[str, Indexed | Streamed],
    samples_of: Callable[[Any], list[Inputs]],
    config: DataConfig,
    seed: int,
    workers: Workers,
) -> tuple[dict[str, Scan], dict[str, int]]:
    """Each split's scan, and how many samples each has lost as copies of an earlier split's."""
    walks = {role: first_walk(each, role, seed, workers) for role, each in loaders.items()}
    if "val" not in walks:
        walks |= _cut(walks["train"], config.val_share, seed)
    scans, copies = dict[str, Scan](), dict[str, int]()
    for role in filter(walks.__contains__, _ROLES):
        found = scan(walks[role], samples_of)
        _check_repeats(found, workers)
        if role != "train":
            count = found.walk.samples
            if kept := _without_copies(found, [] if config.keep_copies else list(scans.values())):
                found = scan(kept, samples_of)
            copies[role], found.walk = count - found.walk.samples, _with_pieces(found)
        scans[role] = replace(found, walk=replace(found.walk, workers=workers.count))
    return scans, {role: count for role, count in copies.items() if count}


def _cut(train: Walk, share: float, seed: int) -> dict[str, Walk]:
    loader = train.loader
    if not isinstance(loader, Indexed) or not loader.loader.batch_size:
        raise InputError("Samples can be held out only from a DataLoader with a batch_size. Give val= too.")
    indices = sorted({each for _, entry in train.entries for each in entry})
    count = min(_MOST_HELD_OUT, max(2, round(share * len(indices))))
    held = [indices[each] for each in np.sort(generator(seed, Draw.SPLIT).permutation(len(indices))[:count])]
    rest = replace(loader, left_out=frozenset(held))
    return {
        "train": replace(train, loader=rest, entries=list(enumerate(rest.plan(train.key)))),
        "val": replace(train, role="val", entries=list(enumerate(loader.rebatched(held)))),
    }


def _without_copies(found: Scan, earlier: list[Scan]) -> Walk | None:
    """None if there are none."""
    walk, origins = found.walk, {origin for each in earlier for origin in each.origins}
    is_copy = np.isin(found.digests, [digest for each in earlier for digest in each.digests])
    is_copy |= np.array([each in origins for each in found.origins] or False)
    if not is_copy.any():
        return None
    entries = []
    for (number, entry), seen in zip(
        walk.entries, np.split(is_copy, np.cumsum(found.sizes)[:-1]), strict=True
    ):
        if found.is_by_index and not seen.all():
            entries.append((number, [entry[row] for row in np.flatnonzero(~seen)]))
        elif not seen.any():  # Otherwise a batch is all that can be left out.
            entries.append((number, entry))
    if len(entries) < 2:
        raise InputError(
            f"{is_copy.sum():,} of the {len(is_copy):,} {walk.role} samples are copies of others that the "
            "run learns from. Give samples of their own, or keep_copies=True."
        )
    return replace(walk, entries=entries)


def _with_pieces(found: Scan) -> Walk:
    """Only the interval takes smaller batches: a model's answer may depend on how its batch is padded."""
    walk = found.walk
    if isinstance(walk.loader, Indexed) and found.is_by_index and len(walk) < _FEWEST_BATCHES:
        pieces = walk.loader.rebatched(found.indices, max(1, walk.samples // _FEWEST_BATCHES))
        walk = replace(walk, pieces=list(enumerate(pieces)))
    if len(walk.pieces or walk) < 2:
        raise InputError(
            f"The {walk.role} data must have at least two batches, since an interval compares them."
        )
    return walk


def _check_repeats(found: Scan, workers: Workers) -> None:
    role = found.walk.role
    if len({workers.from_one(rank, found.fingerprint) for rank in range(workers.count)}) > 1:
        raise InputError(
            f"The {role} data differs between the workers. Give each all of it: infoprune splits it itself."
        )
    if not found.repeats and (role != "train" or workers.count > 1):
        raise InputError(
            f"The {role} data gives other batches each time, from a random state of its own, so they cannot "
            "be compared or split. Draw from the generators of torch, NumPy or random, which are seeded."
        )
    if not found.repeats:
        warn(
            "The train data has a random state of its own, so a resumed run will not repeat an unbroken one "
            "bit for bit. It would if it drew from the generators of torch, NumPy or random."
        )
