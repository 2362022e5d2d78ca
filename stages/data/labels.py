"""From labels as they are given to class numbers, for every format."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from infoprune.errors import InputError, some

from ..console import warn
from .names import likeness
from .splits import Data, Samples, Split

_NO_LABEL = re.compile(r"[-–—?_.]*|-(1|100|99+)(\.0)?|n/a|nan|null|<na>|\\N|unlabell?ed|no.?label", re.I)
NO_NUMBER = re.compile(r"na|none|nil|unknown|unk|missing|tbd|-?inf(inity)?", re.I)  # Classes among words.
_OTHER_TASK = (
    "For several labels give --task multilabel, and for scores --task regress. If these are classes, list "
    "all in --classes."
)
_MANY_CLASSES = 20


@dataclass(frozen=True)
class Wanted:
    """What a run asks of its labels."""

    reads: Literal["classes", "raw", "none"] = "classes"  # As a task says it.
    classes: Collection[str] = ()  # The user has listed these, so each is a class, whatever it looks like.
    task: str = "classify"  # With "auto", the labels and `gives` decide.
    gives: str | None = None  # The `Output` that the model is saved as having; "one" is a score or a logit.


def unlabelled(samples: Mapping[str, Samples]) -> Data:
    return Data([], {name: Split.whole(each, np.zeros(len(each))) for name, each in samples.items()})


def labelled(
    samples: Mapping[str, tuple[Samples, Any]],
    origin: object,
    names: Iterable[Any] | None = None,
    wanted: Wanted = Wanted(),
    place: Callable[[str, int], str] = "{} item {}".format,
) -> Data:
    """Number the classes, and leave out the samples that are marked as having none.

    Args:
        samples: Each split's samples, and their labels.
        origin: What messages call the source.
        names: The classes. Without them, they are the labels that occur, sorted.
        wanted: Whether the labels are classes at all.
        place: Says where a split's sample stands in the source.
    """
    if wanted.reads == "none":
        return unlabelled({name: each for name, (each, _) in samples.items()})
    if wanted.reads == "raw":
        return Data([], {name: Split.with_targets(*pair) for name, pair in samples.items()})
    labels = {name: [*map(plain, each)] for name, (_, each) in samples.items()}
    if "train" in labels and all(each == -1 or is_mark(each) for each in labels.get("test", [0])):
        warn(f"{origin} has no labels for its test samples, so they are not used.")
        del labels["test"]

    def places(values: Collection[Any]) -> list[str]:
        return [
            place(name, row) for name in labels for row, each in enumerate(labels[name]) if each in values
        ]

    def refuse(value: Any, problem: str) -> InputError:
        return InputError(f"{origin}, {places([value])[0]}: {value!r} {problem}")

    present = dict.fromkeys(each for own in labels.values() for each in own)
    classes = [] if names is None else [str(plain(name)) for name in names]
    listed, train = {*classes, *wanted.classes}, labels.get("train", ())
    marks = {each for each in _marks(present) if name_of(each) not in listed}
    kept = [each for each in present if each not in marks]
    if {*kept} == {0, 1} and -1 in marks and not listed:
        raise refuse(-1, "may be a class, or mean no label. Give --classes=-1,0,1 or --classes 0,1.")
    for value in (each for each in kept if name_of(each) not in listed and not isinstance(each, str)):
        if value % 1 or (value < 0 and {*kept} != {-1, 1}):
            raise refuse(value, f"is no class: labels must be text, or whole numbers from 0. {_OTHER_TASK}")
    if not listed and len({*train}) > max(_MANY_CLASSES, len(train) / 2):
        raise InputError(f"{origin}: most labels occur once, so they are amounts or ids. {_OTHER_TASK}")
    if found := places(marks):
        marked = f"{origin}: {len(found):,} samples have no label ({some(marks - {None}) or 'no number'})"
        warn(f"{marked} and are left out: {some(found)}. If that is a class, list all in --classes.")
    for name in (name for name in labels if marks.issuperset(labels[name])):
        raise InputError(f"{origin} has no labels for its {name} samples. --task match needs none.")

    are_numbers = not any(isinstance(each, str) for each in kept)
    kept.sort(key=None if are_numbers else name_of)
    own = [*map(name_of, kept)]
    named: dict[str, Any] = {name: number for number, name in enumerate(classes or own)}
    numbers = places_of_numbers(own, classes) if are_numbers and classes else [*map(named.get, own)]
    if numbers is None or None in numbers:
        raise InputError(f"{origin}: its labels ({some(own)}) do not fit its {len(classes)} classes.")
    number_of, splits = dict(zip(kept, numbers, strict=True)), {}
    for name, values in labels.items():
        split = Split.whole(samples[name][0], np.array([number_of.get(each, -1) for each in values]))
        splits[name] = split.subset(split.labels >= 0)
    return Data(classes or own, splits, numbered=are_numbers and not classes and "." not in "".join(own))


def plain(label: Any) -> Any:
    """Make a label a number, a string or None."""
    if not isinstance(label, (str, int, float, type(None))):
        label = np.asarray(label.cpu() if hasattr(label, "cpu") else label)
        if label.size != 1 or label.dtype.kind not in "biufSU":
            raise InputError(f"A label must be one class, not a vector. {_OTHER_TASK}")
        label = label.item()
    return label.decode(errors="replace") if isinstance(label, bytes) else label if label == label else None


def name_of(label: Any) -> str:
    return str(int(label) if isinstance(label, (int, float)) and label % 1 == 0 else label)


def is_mark(label: Any) -> bool:
    return label is None or (isinstance(label, str) and bool(_NO_LABEL.fullmatch(label)))


def _marks(present: Collection[Any]) -> set[Any]:
    """Find the labels that stand for none. Beside + or 1 alone, a minus is the other class."""
    marks = {each for each in present if is_mark(each)} - ({"-"} if "+" in present else set())
    negative = {each for each in present if isinstance(each, (int, float)) and each < 0 and each % 1 == 0}
    return marks | negative if len(negative) == 1 and {*present} - marks != {-1, 1} else marks


def number_in(cell: str) -> float | None:
    is_number = re.fullmatch(r"[-+]?(\d{1,15}([.,]\d+)?|\.\d+)(e[-+]?\d\d?)?", cell, re.I)
    return float(cell.replace(",", ".")) if is_number else None


def values_of(cells: list[str], refuse: Callable[[int, str], InputError], wanted: Wanted) -> list[Any]:
    """Read a table's labels: as numbers if all are, and else as each name's commonest spelling."""
    counts = Counter(cells)
    for cell in (cell for cell in lists_among(counts) if cell not in wanted.classes):
        raise refuse(cells.index(cell), f"{cell!r} is a list, and a sample takes one label. {_OTHER_TASK}")
    numbers = {cell: number_in(cell) for cell in counts}
    words = [cell for cell in counts if numbers[cell] is None]
    free = [cell for cell in words if cell not in wanted.classes]
    marks = [cell for cell in free if is_mark(cell) or NO_NUMBER.fullmatch(cell)]
    are_rare = 5 * sum(counts[cell] for cell in words if cell not in marks) < counts.total()
    for cell in (cell for cell in free if cell not in marks):
        if re.fullmatch(r"[$€£] ?[\d,]+\.\d+|-?\d+[.,]\d+ ?[%€]", cell):
            raise refuse(cells.index(cell), f"{cell!r} is an amount, and no class. {_OTHER_TASK}")
        if re.fullmatch(r"#(N/A|[A-Z/0]+[!?])", cell) or (are_rare and counts[cell] == 1):
            raise refuse(cells.index(cell), f"{cell!r} is no label like the others. Correct the row.")
    if len(marks) == len(words) and any(each is not None and each >= 0 for each in numbers.values()):
        return [numbers[cell] for cell in cells]
    usual: dict[str, str] = {}
    spelling = {}
    for cell in sorted(counts, key=lambda cell: (-counts[cell], cell)):
        composed = unicodedata.normalize("NFC", cell).rstrip("\0")
        spelling[cell] = usual.setdefault(
            likeness(composed).rstrip(".") if len(composed) > 1 else composed, composed
        )
    if merged := [f"{cell!a} as {name!a}" for cell, name in spelling.items() if cell != name in counts]:
        warn(f"Labels that are written alike are taken as one class: {some(merged)}.")
    return [spelling[cell] for cell in cells]


def lists_among(cells: Collection[str]) -> list[str]:
    """Find cells in brackets, and cells whose parts are labels themselves or change places."""
    parts = {cell: re.split(r"\s*[,;|]\s*", cell) for cell in cells}
    firsts = {each[0] for cell, each in parts.items() if number_in(cell) is None}
    found = [
        cell
        for cell, each in parts.items()
        if each[1:] and (any(w in cells for w in each) or {*each[1:]} & firsts)
    ]
    # Names such as "apple juice" beside "apple" and "juice" do occur, but not many.
    spaced = [
        cell for cell in cells if (each := re.split(r"[\s+&/]+", cell))[1:] and all(w in cells for w in each)
    ]
    bracketed = [cell for cell in cells if re.fullmatch(r"\[.*[,'\"…].*\]|\[[\d .]*\]|[({].*,.*[)}]", cell)]
    return [*bracketed, *found, *(spaced if 5 * len(spaced) >= len(cells) and len(spaced) > 1 else ())]


def places_of_numbers(labels: list[str], classes: list[str]) -> list[int] | None:
    """Find where labels that are bare numbers stand among named classes: counted from 0, or else from 1."""
    if not all(label.isascii() and label.isdecimal() for label in labels):
        return None
    numbers = [int(label) for label in labels]
    if max(numbers) < len(classes):
        return numbers
    return [number - 1 for number in numbers] if min(numbers) >= 1 and max(numbers) == len(classes) else None
