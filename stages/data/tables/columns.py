"""Which columns of a table hold the input, the label and the split."""

import statistics
from collections.abc import Collection
from dataclasses import replace
from itertools import chain
from pathlib import Path

from ...console import warn
from ..images.locating import Locator
from ..labels import Wanted, is_mark, number_in
from ..names import IMAGE_SUFFIX, split_mentioned, split_named
from .decoding import NESTED
from .lists import TRUTH, Listed, Words, items_in
from .queries import LIST_TITLES, PASSAGE_TITLES, QUERY_TITLES, RELEVANCE_TITLES, in_pairs
from .table import EmptyTableError, Table, read_table

_IMAGE_TITLES = ("image", "image id", "image name", "image path", "img", "file", "file name", "path", "id")
_TEXT_TITLES = ("text", "sentence", "content", "review", "utterance", "query", "question", "message", "tweet")
_PAIR_TITLES = (
    *((f"{word} 1", f"{word} 2") for word in ("sentence", "text", "question")),
    *((f"{word} a", f"{word} b") for word in ("sentence", "text")),
    *(("text", "text pair"), ("premise", "hypothesis"), ("question", "sentence")),
    *((first, second) for first in ("query", "question") for second in ("passage", "document", "text")),
)
_LABEL_TITLES = (  # By preference.
    ("label", "labels", "target"),
    ("class", "category", "label name", "label text", "class name", "category name", "choice"),
    ("label id", "class id", "category id", "class index"),
)
_TOPIC_TITLES = ("intent", "sentiment", "topic", "emotion", "polarity")  # Labels, if nothing above is.
_WORD_TITLES = ("tokens", "words")
_TAG_TITLES = ("ner tags", "ner", "tags", "labels", "label", "pos tags", "upos")  # By preference.
_TASK_TITLES = {  # Labels, if the task is known and nothing above is.
    "multilabel": ("tags", "classes", "categories", "genres", "topics", "emotions", "intents"),
    "regress": ("score", "scores", "rating", "stars", "similarity", "value", "y"),
    "tag": _TAG_TITLES,
    "rank": (*RELEVANCE_TITLES, "score"),
}
_OTHER_TEXT_TITLES = ("id", "description", "body", "comment", "document", "intent", "sentiment")
_OTHER_IMAGE_TITLES = ("fold", "kfold", "index", "width", "height", "size", "weight", "source")
_FLAG_TITLES = {  # With the splits for true and for false.
    ("val", "train"): ("is valid", "is val", "is validation"),
    ("test", "train"): ("is test",),
    ("train", "test"): ("is train", "is training", "is training image"),
}
_MOST_SPLIT_VALUES = 12
Taken = Collection[int | None]  # Columns that hold something else.


def table_and_inputs(
    path: Path,
    locator: Locator | None,
    input_column: str | None,
    label_column: str | None = None,
    ranks: bool = False,
) -> tuple[Table, list[int]]:
    """Read a table, and find its column of images, or with no `locator` its one or two columns of texts."""
    given = [name for each in (input_column, label_column) if each for name in (each, *each.split(","))]
    own = _IMAGE_TITLES if locator else chain(_TEXT_TITLES, _OTHER_TEXT_TITLES, *_PAIR_TITLES)
    titles = [*own, *chain(*_LABEL_TITLES), "score", "rating", "relevance"]
    titles += [name for name in given if not name.isdecimal()]
    lists = [*_WORD_TITLES, *_TAG_TITLES, *LIST_TITLES, *chain(*_TASK_TITLES.values())]
    titles += [] if locator else ["tokens", "anchor"]
    table = read_table(path, titles, locator.find if locator else None, lists)
    table = table if locator or (input_column and not ranks) else in_pairs(table)
    pair = [table.titled(*each) for each in (QUERY_TITLES, PASSAGE_TITLES)]
    if input_column and len(table.columns) > 1:
        names = [input_column] if table.titled(input_column) or locator else input_column.split(",")
        if len(names) > 2:
            raise table.unclear("--input-column takes one column, or two with a comma between them.")
        found = [table.chosen(name.strip(), "--input-column") for name in names]
    elif ranks and all(pair):
        found = [each[0] for each in pair]
    else:
        found = _image_columns(table, locator) if locator else _text_columns(table)
    if len(found) == 1 and _holds_words(table, found[0]):
        words: list[str] = [Words.of(items_in(cell) or []) for cell in table.columns[found[0]]]
        return replace(
            table, columns=[words if n in found else each for n, each in enumerate(table.columns)]
        ), found
    for row, cell in (each for index in found for each in enumerate(table.columns[index])):
        if cell == NESTED or isinstance(cell, Listed):
            raise table.fault(row, "the text is a list, an object or not UTF-8. Give one string.")
    return table, found


def _holds_words(table: Table, column: int) -> bool:
    is_meant = column in table.titled(*_WORD_TITLES) or tag_column(table, [column]) is not None
    return is_meant and all(items_in(cell) is not None for cell in table.columns[column])


def _holds_lists(cells: list[str]) -> bool:
    return any(isinstance(cell, Listed) for cell in cells)


def tag_column(table: Table, inputs: list[int]) -> int | None:
    """Find a column that lists a tag for each word of the text."""
    counts = [
        len(cell.words if isinstance(cell, Words) else items_in(cell) or ())
        for cell in table.columns[inputs[0]][:50]
    ]
    for column in (n for title in _TAG_TITLES for n in table.titled(title) if n not in inputs):
        own = [len(items_in(cell) or cell.split()) for cell in table.columns[column][:50]]
        if 2 * sum(a == b for a, b in zip(own, counts, strict=False)) > len(counts):
            return column
    return None


def _image_columns(table: Table, locator: Locator) -> list[int]:
    sampled = dict(enumerate(cells[:: max(1, len(cells) // 50)] for cells in table.columns))
    # The cheap sign comes first: looking a name up needs a list of every file.
    found = [n for n, cells in sampled.items() if 2 * len([*filter(IMAGE_SUFFIX.search, cells)]) > len(cells)]
    if len(found) != 1:
        hits = {n: len({tuple(locator.find(cell)) for cell in sampled[n]} - {()}) for n in found or sampled}
        found = [n for n in table.titled(*_IMAGE_TITLES) if hits.get(n)]
        found = found if len(found) == 1 else [n for n in hits if 0 < hits[n] == max(hits.values())]
    if not found:
        raise EmptyTableError(table.unclear(f"no column names images in or below {locator.root}."))
    if len(found) > 1:
        raise table.unclear("several columns may name the image. Name one with --input-column.")
    return found


def _text_columns(table: Table) -> list[int]:
    for pair in _PAIR_TITLES:
        if all(len(table.titled(title)) == 1 for title in pair):
            return [table.titled(title)[0] for title in pair]
    for column in (n for n in table.titled(*_WORD_TITLES) if _holds_words(table, n)):
        if tag_column(table, [column]) is not None or not table.titled(*_TEXT_TITLES):
            return [column]
    prose = [
        index for index, cells in enumerate(table.columns) if _is_prose(cells) and not _holds_lists(cells)
    ]
    found = [0] if len(table.columns) == 1 else table.titled(*_TEXT_TITLES) or prose
    if len(found) != 1:
        cure = "Name it with --input-column, or a pair as FIRST,SECOND."
        raise table.unclear(f"it is not clear which column is the text. {cure}")
    for other in [index for index in prose if index not in found][:1]:
        cure = f"For pairs, give --input-column {found[0] + 1},{other + 1}"
        warn(f"{table.path}: column {other + 1} holds texts too, and is not used. {cure}")
    return found


def _is_prose(cells: list[str]) -> bool:
    """Whether cells are mostly unlike, and of several words or in a script that has no spaces."""
    is_wordy = statistics.fmean(" " in cell or not cell.isascii() for cell in cells) > 0.5
    return is_wordy and 2 * len(set(cells)) > len(cells)


def split_column(table: Table, taken: Taken) -> tuple[int | None, list[str]]:
    """Find the column that gives each row's split, if any does, and those splits."""

    def read(column: int, meanings: dict, wanted: str) -> tuple[int, list[str]]:
        for row, cell in enumerate(table.columns[column]):
            if not meanings.get(cell):
                raise table.fault(row, f"the split {cell!r} is not {wanted}.")
        return column, [meanings[cell] for cell in table.columns[column]]

    for splits, titles in _FLAG_TITLES.items():
        for column in table.titled(*titles):
            known = {cell for cell in table.columns[column] if cell.lower() in TRUTH}
            return read(column, {cell: splits[1 - TRUTH[cell.lower()]] for cell in known}, "true or false")
    for column, cells in enumerate(table.columns):
        if column in taken or len(values := set(cells)) > _MOST_SPLIT_VALUES:
            continue
        named = {split_named(cell) for cell in values}
        if (
            column in table.titled("split", "subset", "partition")
            or named == {"train"}
            or len(named - {None}) > 1
            or (column in table.titled("set", "usage", "data set", "phase", "mode") and any(named))
        ):
            return read(column, {cell: split_mentioned(cell) for cell in values}, "train, val or test")
    return None, []


def titled_label_column(table: Table) -> int | None:
    """Find the column that is titled like a label, unless another so titled says more."""
    titled = [[n for n in table.titled(*titles) if any(table.columns[n])] for titles in _LABEL_TITLES]
    for found in titled if any(titled) else [table.titled(*_TOPIC_TITLES)]:
        if len(found) == 1 and all(_determines(table, found[0], other) for other in chain(*titled)):
            return found[0]
    return None


def task_columns(table: Table, taken: Taken, task: str, wanted: Wanted) -> list[int]:
    """Find the labels of a task other than classification, where no column is titled like a class."""
    left = [n for n in range(len(table.columns)) if n not in taken]
    titled = [n for n in table.titled(*_TASK_TITLES.get(task, ())) if n in left]
    if task == "rank":  # Scores with fractions are a retriever's, and no judgements.
        return [n for n in titled if not _has_fractions(table.columns[n])][:1]
    if task == "tag":
        return titled[:1]
    flags = [n for n in left if table.header and _are_mostly_flags(table.columns[n])]
    if task == "multilabel":
        return titled[:1] or (flags if len(flags) > 1 else [])
    if task == "auto" and wanted.gives in (None, "embedding"):
        scores = [n for n in table.titled(*_TASK_TITLES["regress"]) if _has_fractions(table.columns[n])]
        varying = [n for n in flags if len({*table.columns[n]}) > 1 and not wanted.gives]
        if len(varying) > 1:
            return flags
        return scores if len(scores) == 1 and not _repeating(table, {*left} - {*scores}) else []
    ids = table.titled("", "id", "idx", "index", *_OTHER_IMAGE_TITLES)
    numbers = [
        n for n in left if n not in ids and any(number_in(cell) is not None for cell in table.columns[n][:5])
    ]
    found = titled or [n for n in numbers if table.columns[n][:3] not in (["0", "1", "2"], ["1", "2", "3"])]
    return found if task == "regress" and len(found) == 1 else []


def _repeating(table: Table, among: Collection[int]) -> list[int]:
    """Find the columns that may hold classes. Ids and dates do not."""
    return [n for n in among if 1 < len({*table.columns[n]}) <= 0.9 * len(table.lines)]


def _has_fractions(cells: list[str]) -> bool:
    return any((number_in(cell) or 0) % 1 for cell in cells)


def flag_in(cell: str) -> int | None:
    """Read yes as 1, and no or nothing as 0."""
    if (flag := TRUTH.get(cell.lower() or "no")) is None and (number := number_in(cell)) in (0, 1):
        return int(number == 1)
    return flag


def _are_mostly_flags(cells: list[str]) -> bool:
    """A column with a few other values is taken too, so that they are named and no label is lost."""
    filled = [flag_in(cell) is not None for cell in cells if not is_mark(cell)]
    return bool(filled) and statistics.fmean(filled) >= 0.75


def untitled_label_column(table: Table, taken: Taken, of_images: bool) -> int | None:
    """Find the label by its values. A table of images is there for its labels; one of texts may have none."""
    taken = [*taken, *(table.titled(*_OTHER_IMAGE_TITLES) if of_images else ())]
    counts = {
        n: len(set(cells))
        for n, cells in enumerate(table.columns)
        if n not in taken and any(cells) and not _holds_lists(cells)
    }
    left = _repeating(table, counts) or [*counts] * of_images
    if len(left) <= (of_images or not table.header):
        return left[0] if left else None
    for index in left if of_images and not table.header else ():
        if 2 * counts[index] <= len(table.lines) and all(_determines(table, index, other) for other in left):
            return index  # The finest of several levels.
    raise table.unclear("it is not clear which column is the label. Give --label-column, or --task match.")


def class_names(table: Table, column: int) -> list[str] | None:
    """List the classes' names by their numbers, where the file or a second column gives both."""
    if table.title(column) in table.names:
        return table.names[table.title(column)]
    for other in table.titled(*chain(*_LABEL_TITLES)):
        for numbers, names in ((other, column), (column, other)):
            pairs = set(zip(table.columns[numbers], table.columns[names], strict=True))
            pairs = {(number, name) for number, name in pairs if name and number != "-1"}
            found = {number_in(number): name for number, name in pairs if number_in(name) is None}
            if None not in found and len(set(found.values())) == len(pairs) > 0:
                order = sorted(found, key=lambda number: number or 0)
                has_no_gap = order[0] in (0, 1) and order[-1] == order[0] + len(order) - 1
                return [found[number] for number in order] if names == column or has_no_gap else None
    return None


def _determines(table: Table, fine: int, coarse: int) -> bool:
    pairs = set(zip(table.columns[fine], table.columns[coarse], strict=True))
    return len(pairs) == len(set(table.columns[fine]))
