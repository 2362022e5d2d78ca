"""Class-stratified samples for scoring."""

import numpy as np

from infoprune.errors import InputError, some

from ..console import warn

_FEWEST_PER_CLASS = 8  # With many classes, a round takes a subset of them rather than fewer images each.


def check_classes(labels: np.ndarray, classes: list[str]) -> None:
    counts = np.bincount(labels, minlength=len(classes))
    if (usable := (counts >= 2).sum()) < 2:
        raise InputError(f"Scoring needs two classes with at least two training images each; found {usable}.")
    if scarce := [name for name, count in zip(classes, counts, strict=True) if count < 2]:
        warn(f"Classes with fewer than two training images are left out of scoring: {some(scarce, 5)}.")


def draw_round(labels: np.ndarray, size: int, chance: np.random.Generator) -> np.ndarray:
    """The positions of at most `size` images, as evenly spread over classes as their sizes allow."""
    usable = np.flatnonzero(np.bincount(labels) >= 2)
    chosen = chance.permutation(usable)[: max(2, size // _FEWEST_PER_CLASS)]
    members = [chance.permutation(np.flatnonzero(labels == label)) for label in chosen]
    return np.concatenate([each[: size // len(chosen)] for each in members])
