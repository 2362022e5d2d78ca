"""Making the classes of one source agree with those of another, or with a model's."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from infoprune.errors import InputError, counted, some

from ..console import warn
from .labels import NO_NUMBER, places_of_numbers
from .names import likeness
from .splits import Data, Split


def places_by_name(names: list[str], classes: list[str]) -> list[int | None]:
    """Where each name stands among `classes`: as it is, or else written alike, if only one class is."""
    # Hubs list synonyms, as in "tench, Tinca tinca".
    forms = [{likeness(name), likeness(name.partition(",")[0])} for name in classes]
    counts = Counter(form for each in forms for form in each)
    alike = {form: place for place, each in enumerate(forms) for form in each if counts[form] == 1}
    exact = {name: place for place, name in enumerate(classes)}
    return [exact.get(name, alike.get(likeness(name))) for name in names]


def renumbered(split: Split, own: list[str], classes: list[str], what: str) -> Split:
    places = places_among(own, classes, np.unique(split.class_numbers), what)
    return split.renumbered(np.array(places), len(classes))


def places_among(own: list[str], classes: list[str], present: Iterable[int], what: str) -> list[int]:
    """Match classes by name, or give -1. Labels that are bare numbers count in the order of named classes."""
    places = places_by_name(own, classes)
    if unknown := [own[label] for label in present if places[label] is None]:
        named = not all(name.isdecimal() for name in classes)
        if not (counted := places_of_numbers(own, classes) if named else None):
            raise InputError(f"{what} has unknown classes: {some(unknown)}. Known are: {some(classes, 5)}.")
        places = list(counted)
    return [-1 if place is None else place for place in places]


def in_class_order(data: Data, classes: list[str], origin: str) -> Data:
    if len(set(classes)) != len(classes):
        raise InputError(f"{origin} names a class twice.")
    splits = {
        name: renumbered(split, data.classes, classes, f"Compared with {origin}, the {name} data")
        for name, split in data.splits.items()
    }
    return replace(data, classes=classes, splits=splits, numbered=False)


def matched_to_model(data: Data, outputs: int, names: list[str] | None) -> Data:
    """Number the classes as a trained model does. It has this many outputs, and may have names for them."""
    if names:
        return _matched_by_name(data, names)
    if outputs == len(data.classes):
        return data
    if data.numbered and outputs == int(data.classes[-1]) + 1:  # Some of its classes do not occur.
        return in_class_order(data, [str(number) for number in range(outputs)], "the model")
    empty = _empty_classes(data)
    if outputs == len(data.classes) - len(empty):
        warn(f"Classes with no images are left out, as the model has none for them: {some(empty)}.")
        return in_class_order(data, [name for name in data.classes if name not in empty], "the model")
    return data


def _empty_classes(data: Data) -> list[str]:
    used = {label for split in data.splits.values() for label in np.unique(split.class_numbers)}
    return [name for label, name in enumerate(data.classes) if label not in used]


def _matched_by_name(data: Data, names: list[str]) -> Data:
    places = places_by_name(data.classes, names)
    is_moved = any(place not in (None, own) for own, place in enumerate(places)) and not data.numbered
    are_numbers = data.numbered or places_of_numbers(data.classes, names)  # Folders sort as 1, 10, 2.
    if None in places and are_numbers and not is_moved and len(names) == len(data.classes):
        ordered = in_class_order(data, sorted(data.classes, key=int), "the model")
        # Numbered folders of images are what their user calls the classes. A table's numbers are only codes.
        are_codes = data.any_samples.lengths is not None and len(set(names)) == len(names)
        return replace(ordered, classes=names) if are_codes else ordered
    # The data's own spelling stays. It also tells apart classes that a hub gives one name.
    spelling = dict(zip(places, data.classes, strict=True))
    try:
        return in_class_order(data, [spelling.get(*each) for each in enumerate(names)], "the model")
    except InputError as error:
        raise InputError(
            f"{error} To pair them, list the data's names in the order of the model's ({some(names, 10)}), "
            "as --classes FIRST,SECOND,… or in a file with one a line."
        ) from error


def check_no_strays(data: Data, head: list[str]) -> None:
    """Refuse to replace a trained head, with these classes, for a few labels beside all of them."""
    labels = np.concatenate([each.class_numbers for each in data.splits.values()])
    sizes = Counter(data.classes[label] for label in labels)
    if data.numbered or head[0] == "LABEL_0":  # With no names to go by, its classes are the largest.
        known = [name for name, _ in sizes.most_common() if not NO_NUMBER.fullmatch(name)][: len(head)]
    else:
        known = [
            name for name, at in zip(sizes, places_by_name([*sizes], head), strict=True) if at is not None
        ]
    extra, usual = (
        [name for name in sizes if name not in known],
        sum(sizes[name] for name in known) / len(head),
    )
    are_strays = all(2 * sizes[name] < usual or NO_NUMBER.fullmatch(name) for name in extra)
    if 0 < len(extra) < len(head) == len(known) and are_strays and not data.is_listed:
        found = some(f"{name!r} ({counted(sizes[name], 'sample')})" for name in extra)
        raise InputError(
            f"The model's trained head fits every class but {found}. Correct those labels, or write - to "
            "leave their samples out. To train a new head for them too, list all classes in --classes."
        )
