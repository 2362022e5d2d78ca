"""From labels as they are given to class numbers."""

import numpy as np

from infoprune.errors import InputError, some


def number_labels(
    labels: dict[str, np.ndarray], names: np.ndarray | list[str] | None, origin: object
) -> tuple[list[str], dict[str, np.ndarray]]:
    """Whole numbers stay as they are; text is numbered in the order of `names`, else sorted."""
    classes = None if names is None else [str(name) for name in names]
    joined = np.concatenate(list(labels.values()))
    if joined.dtype.kind in "US":
        present = np.unique(joined.astype(str)).tolist()
        classes = classes or present
        if unknown := set(present) - set(classes):
            raise InputError(f"{origin} has labels that are not among its classes: {some(sorted(unknown))}.")
        number = {name: index for index, name in enumerate(classes)}
        return classes, {name: np.array([number[y] for y in ys.astype(str)]) for name, ys in labels.items()}
    most = len(classes) if classes else 10**6
    if joined.dtype.kind not in "biuf" or not np.all((joined >= 0) & (joined < most) & (joined % 1 == 0)):
        raise InputError(f"{origin}: labels must be text, or whole numbers from 0 to {most - 1}.")
    return classes or [str(number) for number in range(int(joined.max()) + 1)], labels
