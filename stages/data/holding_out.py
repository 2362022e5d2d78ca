"""Validation and test samples that training has not seen."""

from dataclasses import replace

import numpy as np

from infoprune.errors import InputError

from ..workers.seeds import Draw, generator
from .splits import RANKING, Data

_MOST_VALIDATION_SAMPLES = 5000


def held_out(
    data: Data, digests: dict[str, np.ndarray] | None, share: float, seed: int
) -> tuple[Data, dict[str, int]]:
    """Leave out copies of an earlier split's samples, and cut a validation split if none is left.

    `digests` are equal for copies; with None, there are none. Also returns how many each split has lost.
    Queries are held out whole, with all their passages.
    """
    queries = {
        name: each.targets["query"]
        for name, each in data.splits.items()
        if data.task in RANKING and each.targets is not None
    }
    digests = digests and (queries or digests)
    splits, copies = dict(data.splits), dict.fromkeys(["val", "test"], 0)
    for name, earlier in {"val": ["train"], "test": ["train", "val"]}.items():
        if digests and name in splits:
            seen = np.isin(digests[name], [n for each in earlier for n in digests.get(each, ())])
            splits[name], copies[name] = splits[name].subset(~seen), int(seen.sum())
    splits = {name: split for name, split in splits.items() if len(split)}
    if is_cut := "val" not in splits and "train" in splits:
        train = splits["train"]
        ids = (queries or digests or {"train": np.arange(len(train))})["train"]
        share = min(share, _MOST_VALIDATION_SAMPLES / len(train)) if queries else share
        # A held-out sample counts once, or its interval would be too narrow, and its copies leave training.
        firsts = np.sort(np.unique(ids, return_index=True)[1])
        held = firsts[_share_of_each_class(train.labels[firsts], share, seed)]
        held = np.flatnonzero(np.isin(ids, ids[held])) if queries else held
        splits |= {"train": train.subset(~np.isin(ids, ids[held])), "val": train.subset(held)}
        copies["val"] += len(train) - len(splits["train"]) - len(held)
    return replace(data, splits=splits, val_is_cut=is_cut), {name: n for name, n in copies.items() if n}


def _share_of_each_class(labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Mark a seeded share of each class, which leaves it at least two samples for scoring."""
    share = min(share, _MOST_VALIDATION_SAMPLES / len(labels))
    order = generator(seed, Draw.SPLIT).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    held = np.zeros(len(labels), bool)
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        held[members[: max(0, min(max(1, round(share * len(members))), len(members) - 2))]] = True
    if not held.any():
        raise InputError("There are too few different samples to hold any out. Give a class three, or --val.")
    return held
