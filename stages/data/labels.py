"""From labels as they are given to class numbers."""

import numpy as np

from infoprune.errors import InputError, some

from .splits import Data, Samples, Split


def unlabelled(samples: dict[str, Samples]) -> Data:
    return Data([], {name: Split.whole(each, np.zeros(len(each))) for name, each in samples.items()})


def labelled(
    samples: dict[str, tuple[Samples, np.ndarray]],
    origin: object,
    names: np.ndarray | list[str] | None = None,
) -> Data:
    """From each split's images and labels. The classes are `names`, or else the labels that occur, sorted."""
    joined = np.concatenate([_plain(labels) for _, labels in samples.values()])
    classes = None if names is None else [str(name) for name in _plain(np.asarray(names))]
    present, numbers = np.unique(joined, return_inverse=True)
    if joined.dtype.kind == "U":
        classes = classes or present.tolist()
        if unknown := set(present.tolist()) - set(classes):
            raise InputError(f"{origin} has labels that are not among its classes: {some(sorted(unknown))}.")
        positions = {name: index for index, name in enumerate(classes)}
        numbers = np.array([positions[name] for name in present])[numbers]
    else:
        whole = joined.dtype.kind in "biuf" and bool((present % 1 == 0).all())
        if not whole or (present[0] < 0 and present.tolist() != [-1, 1]):
            raise InputError(
                f"{origin}: labels must be text, or whole numbers from 0. It has {some(present)}."
            )
        ids = [str(int(number)) for number in present]
        if classes is not None:
            if (places := places_of_numbers(ids, classes)) is None:
                raise InputError(
                    f"{origin}: labels must be text, or whole numbers from 0 to {len(classes) - 1}."
                )
            numbers = np.array(places)[numbers]
    ends = np.cumsum([len(labels) for _, labels in samples.values()])[:-1]
    parts = zip(samples.items(), np.split(numbers, ends), strict=True)
    splits = {name: Split.whole(images, part) for (name, (images, _)), part in parts}
    return Data(classes or ids, splits, numbered=classes is None)


def _plain(labels: np.ndarray) -> np.ndarray:
    return np.char.decode(labels, errors="replace") if labels.dtype.kind == "S" else labels


def places_of_numbers(labels: list[str], classes: list[str]) -> list[int] | None:
    """Where labels that are bare numbers stand among named classes: counted from 0, or else from 1."""
    if not all(label.isascii() and label.isdecimal() for label in labels):
        return None
    numbers = [int(label) for label in labels]
    if max(numbers) < len(classes):
        return numbers
    return [number - 1 for number in numbers] if min(numbers) >= 1 and max(numbers) == len(classes) else None
