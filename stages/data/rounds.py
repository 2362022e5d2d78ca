"""Class-stratified samples for scoring."""

import numpy as np

_FEWEST_PER_CLASS = 8  # With many classes, a round takes a subset of them rather than fewer images each.


def draw_round(labels: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """The positions of at most `size` images, as evenly spread over classes as their sizes allow."""
    usable = np.flatnonzero(np.bincount(labels) >= 2)
    chosen = rng.permutation(usable)[: max(2, size // _FEWEST_PER_CLASS)]
    members = [rng.permutation(np.flatnonzero(labels == label)) for label in chosen]
    return np.concatenate([each[: size // len(chosen)] for each in members])
