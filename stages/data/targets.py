"""Labels that are no single class: several labels, scores, tags, or a passage's relevance."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from infoprune.errors import InputError, some

from ..console import warn
from .labels import (
    NO_NUMBER,
    Wanted,
    is_mark,
    labelled,
    lists_among,
    name_of,
    number_in,
    places_of_numbers,
    plain,
    values_of,
)
from .splits import JUDGEMENT, Data, Samples, Split, Tagged, digest_of
from .tables.lists import TRUTH, items_in, words_of
from .texts.rivals import with_rivals
from .texts.tokens import Texts

_STRAYS = 0.02  # Lists or fractions in a smaller share of the samples are more likely mistakes.


@dataclass(frozen=True)
class Given:
    """Each split's samples, and their labels as the source has them."""

    splits: Mapping[str, tuple[Samples, Any]]
    origin: object  # What messages call the source.
    names: Iterable[Any] | None = None  # Of its classes, or of the columns of its labels.
    place: Callable[[str, int], str] = "{} item {}".format  # Says where a split's sample stands.

    def fault(self, split: str, row: int, problem: str) -> InputError:
        return InputError(f"{self.origin}, {self.place(split, row)}: {problem}")

    def parsed(self, parse: Callable[[Any], Any]) -> dict[str, list[Any]]:
        """Parse every label. A `ValueError` says what is wrong with one."""
        found: dict[str, list[Any]] = {split: [] for split in self.splits}
        for split, (_, labels) in self.splits.items():
            for row, label in enumerate(labels):
                try:
                    found[split].append(parse(_value(label)))
                except ValueError as error:
                    raise self.fault(split, row, str(error)) from error
        return found

    def with_targets(
        self, targets: dict[str, list[Any]], array: Callable[[list], np.ndarray]
    ) -> dict[str, Split]:
        """Leave out the samples whose target is None."""
        splits = {}
        for name, own in targets.items():
            rows = np.flatnonzero([each is not None for each in own])
            if not len(rows) and name == "test" and "train" in targets:
                warn(f"{self.origin} has no labels for its test samples, so they are not used.")
                continue
            if not len(rows):
                raise InputError(
                    f"{self.origin} has no labels for its {name} samples. --task match needs none."
                )
            if left := [self.place(name, row) for row, each in enumerate(own) if each is None]:
                warn(f"{self.origin}: {len(left):,} samples have no label and are left out: {some(left)}.")
            whole = Split.whole(self.splits[name][0], np.zeros(len(own)))
            splits[name] = replace(whole.subset(rows), targets=array([own[row] for row in rows]))
        return splits


def with_labels(given: Given, wanted: Wanted) -> Data:
    """Read the labels as the task takes them."""
    if task := task_of((each for _, own in given.splits.values() for each in own), wanted):
        return READERS[task](given, wanted)
    return labelled(given.splits, given.origin, given.names, wanted, given.place)


def task_of(labels: Iterable[Any], wanted: Wanted) -> str | None:
    """Name the reader for these labels; None for classes. Under `auto`, they or else the model decide."""
    if wanted.task != "auto" or wanted.reads == "none":
        return wanted.task if wanted.task in READERS else None
    values = [each for each in map(_value, labels) if isinstance(each, list) or not is_mark(each)]
    if wanted.gives == "one" and len({*map(str, values)}) > 2 and all(map(_is_number, values)):
        return "regress"
    own = {"labels": "multilabel", "scores": "regress", "tokens": "tag"}.get(str(wanted.gives))
    free = [each for each in values if isinstance(each, list) or name_of(each) not in wanted.classes]
    return _task_shown(free, _STRAYS * len(values)) or own


def _task_shown(values: list[Any], strays: float) -> str | None:
    """None also where the labels can be read in two ways."""
    if lists := [each for each in values if isinstance(each, list)]:
        if _are_flags(lists):
            lists = [[*filter(None, each)] for each in lists]
        elif len({*map(len, lists)}) == 1 and all(map(_is_number, lists[0])):
            return None
        return "multilabel" if sum(len(each) > 1 for each in lists) > strays else None
    cells = {each for each in values if isinstance(each, str)}
    several = {cell for cell in lists_among(cells) if re.search("[,;|]", cell)}
    odd = [each for each in values if not (_is_number(each) or NO_NUMBER.fullmatch(each))]
    if not odd or (not several and 4 * len(odd) <= len(values) and len(odd) < 2 * len({*odd})):  # Slips.
        fractions = sum((_number(each) or 0) % 1 > 0 for each in values)
        return "regress" if fractions > strays and not several else None
    return "multilabel" if sum(each in several for each in values) > strays else None


def _value(label: Any) -> Any:
    """Make a label a number, a string, None, or a list of those."""
    if isinstance(label, str):
        return label if (items := items_in(label)) is None else items
    if isinstance(label, (list, tuple, set)):
        return [*map(plain, label)]
    if getattr(label, "ndim", 0) and np.prod(label.shape) != 1:
        return [*map(plain, label.tolist())]
    return plain(label)


def _number(value: Any) -> float | None:
    return number_in(value.replace("−", "-")) if isinstance(value, str) else value


def _is_number(value: Any) -> bool:
    return isinstance(_number(value), (int, float))


def _are_flags(lists: Collection[list]) -> bool:
    """Whether each has a 0 or 1 for every label."""
    return len({*map(len, lists)}) == 1 and {item for each in lists for item in each} == {0, 1}


def _numbered(given: Given, items: Iterable[Any], wanted: Wanted) -> tuple[dict[Any, int], Data]:
    """Number the labels that occur in lists. Also gives the classes, as data with no splits yet."""
    present = list(items)
    cells = [name_of(each) for each in present]
    exact = replace(wanted, classes={*cells})  # Whatever it looks like, each is one label.
    read = values_of(cells, lambda _, text: InputError(f"{given.origin}: {text}"), exact)
    own = dict(zip(present, map(name_of, read), strict=True))
    are_numbers = not any(isinstance(each, str) for each in read)
    if are_numbers and (odd := [name for name in own.values() if not name.isdecimal()]):
        raise InputError(f"{given.origin}: {odd[0]} is no label. For scores, pass --task regress.")
    names = sorted({*own.values()}, key=int if are_numbers else None)
    classes = [*map(name_of, map(plain, [] if given.names is None else given.names))]
    if {*names} <= {*classes}:
        places: Any = [*map(classes.index, names)]
    elif not (classes and are_numbers):
        classes, places = names, range(len(names))
    elif not (places := places_of_numbers(names, classes)):
        raise InputError(
            f"{given.origin}: its labels ({some(names[::-1])}) do not fit its {len(classes)} names."
        )
    place_of = dict(zip(names, places, strict=True))
    numbers = {item: place_of[name] for item, name in own.items()}
    return numbers, Data(classes, {}, numbered=are_numbers and classes is names)


def _several_labels(given: Given, wanted: Wanted) -> Data:
    cells = {
        each for own in given.parsed(lambda value: value).values() for each in own if isinstance(each, str)
    }
    words = {word for cell in cells for word in cell.split()}
    is_spaced = len(words) < len(cells) or all(map(_is_number, words)) or bool(lists_among(cells))
    separator = "[,;|]" if re.search("[,;|]", "".join(cells)) or not is_spaced else r"\s"

    def parse(value: Any) -> list[Any] | None:
        if isinstance(value, list):
            return value
        if value != "" and (is_mark(value) or value == -1):
            return None
        return [*filter(None, map(str.strip, re.split(separator, name_of(value))))]

    lists = given.parsed(parse)
    lists = {name: own if any(own) else [None] * len(own) for name, own in lists.items()}
    if _are_flags(every := [each for own in lists.values() for each in own if each is not None]):
        names = [*map(str, range(len(every[0])) if given.names is None else given.names)]
        if len(names) != len(every[0]):
            raise InputError(
                f"{given.origin} has {len(every[0])} labels for a sample, but {len(names)} names."
            )
        splits = given.with_targets(lists, lambda own: np.array(own, bool))
        return Data(names, splits, numbered=given.names is None, task="multilabel")
    numbers, data = _numbered(given, (item for each in every for item in each), wanted)

    def flags(own: list[list[Any]]) -> np.ndarray:
        found = np.zeros((len(own), len(data.classes)), bool)
        for row, items in enumerate(own):
            found[row, [numbers[item] for item in items]] = True
        return found

    return replace(data, splits=given.with_targets(lists, flags), task="multilabel")


def _numbers(given: Given, known: Mapping[str, float]) -> dict[str, list[Any]]:
    """Read each label as a list of numbers, or as None if it has a mark for none."""
    rows = given.parsed(lambda value: value if isinstance(value, list) else [value])
    cells = {item for own in rows.values() for each in own for item in each if isinstance(item, str)}
    commas = [cell for cell in cells if "," in cell]
    has_points = any("." in cell for cell in cells)
    may_be_thousands = has_points or all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in commas)

    def number(item: Any) -> float | None:
        if isinstance(item, str) and item.lower() in known:
            return known[item.lower()]
        if not _is_number(item) and (is_mark(item) or NO_NUMBER.fullmatch(item)):
            return None
        if not _is_number(item) or not np.isfinite(_number(item) or 0):
            raise ValueError(f"{item!r} is no number. Write it plainly, as 1234.5, or see --label-column.")
        if may_be_thousands and "," in str(item):
            raise ValueError(f"the comma in {item!r} can be read in two ways. Write numbers as 1234.5.")
        return _number(item)

    return given.parsed(lambda value: [*map(number, value if isinstance(value, list) else [value])])


def _scores(given: Given, wanted: Wanted) -> Data:
    rows = _numbers(given, {})
    values = {item for own in rows.values() for each in own for item in each} - {None}
    negative = {each for each in values if each < 0}
    # Alone below zero, -1 or -999 stands for no label, unless the scale runs from -1 to 1.
    is_marked = len(negative) == 1 and is_mark(name_of(min(values))) and (min(values) < -1 or max(values) > 1)
    marks, width = {None, *(negative if is_marked else ())}, max(len(own[0]) for own in rows.values())
    for name, own in rows.items():
        for row in (row for row, each in enumerate(own) if len(each) != width and each != [None]):
            raise given.fault(name, row, f"this sample has {len(own[row])} scores, and others have {width}.")
    kept = {name: [None if marks & {*each} else each for each in own] for name, own in rows.items()}
    names = [*map(str, () if given.names is None or width == 1 else given.names)]
    return Data(names, given.with_targets(kept, lambda own: np.array(own, float)), task="regress")


def _tags(given: Given, wanted: Wanted) -> Data:
    lists = given.parsed(lambda value: value if isinstance(value, list) else name_of(value).split() or None)
    for name, (samples, _) in given.splits.items():
        if not isinstance(samples, Texts) or len(samples.texts[0]) > 1:
            raise InputError("--task tag is for single texts. Give a CoNLL file, or tokens and tags.")
        for row, tags in enumerate(lists[name]):
            if tags is not None and len(tags) != (count := len(words_of(samples.texts[row][0]))):
                problem = (
                    f"{count} words have {len(tags)} tags. A tagger needs one for each, or --task match."
                )
                raise given.fault(name, row, problem)
        # A competition's test set has a stand-in for every tag.
        lists[name] = [
            None if all(is_mark(tag) or tag == -1 for tag in each or ()) else each for each in lists[name]
        ]
    numbers, data = _numbered(
        given, (tag for own in lists.values() for each in own for tag in each or ()), wanted
    )

    def tagged(own: list[list[Any]]) -> np.ndarray:
        return np.fromiter(
            (Tagged.in_order(np.array([numbers[tag] for tag in each])) for each in own), object
        )

    return replace(data, splits=given.with_targets(lists, tagged), task="tag")


def _judgements(given: Given, wanted: Wanted) -> Data:
    """A split with no relevance at all is unjudged. A passage counts once for its query."""
    grades, splits = _numbers(given, TRUTH), {}
    for name, (samples, _) in given.splits.items():
        if not isinstance(samples, Texts) or len(samples.texts[0]) != 2:
            raise InputError(
                "--task rank needs queries with passages. Name both: --input-column QUERY,PASSAGE."
            )
        is_judged = any(each[0] is not None for each in grades[name])
        records = [
            None
            if is_judged and grade is None
            else (_query_id(query), np.nan if grade is None else max(0, grade), False)
            for (query, _), (grade, *_) in zip(samples.texts, grades[name], strict=True)
        ]
        split = given.with_targets({name: records}, lambda own: np.array(own, JUDGEMENT))[name]
        firsts = {samples.texts[row]: at for at, row in reversed([*enumerate(split.rows)])}
        splits[name] = with_rivals(split.subset(np.sort([*firsts.values()])))
    return Data([], splits, task="rank")


def _query_id(query: str) -> int:
    return digest_of(" ".join(query.casefold().split()).encode(errors="replace"))


READERS: dict[str, Callable[[Given, Wanted], Data]] = {
    "multilabel": _several_labels,
    "regress": _scores,
    "tag": _tags,
    "rank": _judgements,
}
