"""Damage that an average hides: a constant answer, or a class that is lost."""

import numpy as np
from scipy.special import bdtr

_FALSE_ALARMS = 0.05  # Over all classes together.
_KEPT, _KEPT_IF_RARE = 0.5, 0.8  # Of a class's right answers. A rare one's loss hardly shows in the metric.


def class_failure(
    labels: np.ndarray, before: np.ndarray, after: np.ndarray, classes: list[str]
) -> str | None:
    """Say what is broken, from each sample's class and the two models' answers."""
    if len(np.unique(after)) == 1 < len(np.unique(labels)):
        return f"It gives every sample the same answer, {classes[int(after[0])]}."
    sizes, *right = (
        np.bincount(labels, each, len(classes)) for each in (None, before == labels, after == labels)
    )
    return collapse_among(sizes, right[0], right[1], classes)


def collapse_among(
    sizes: np.ndarray, before: np.ndarray, after: np.ndarray, classes: list[str]
) -> str | None:
    """Name a class that clearly keeps too few of its right answers, by a binomial test."""
    is_rare = sizes < sizes.sum() / max(1, np.count_nonzero(sizes)) / 2
    chances = bdtr(np.minimum(after, before), before.astype(int), np.where(is_rare, _KEPT_IF_RARE, _KEPT))
    if (
        chances[worst := int(chances.argmin())] * np.count_nonzero(before) >= _FALSE_ALARMS
        or not before.any()
    ):
        return None
    return (
        f"The class {classes[worst]} has collapsed: of its {sizes[worst]:.0f} samples, {before[worst]:.0f} "
        f"were found before and {after[worst]:.0f} are now."
    )
