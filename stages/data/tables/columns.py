"""Which columns of a table hold the input, the label and the split."""

import statistics
from collections.abc import Collection
from itertools import chain
from pathlib import Path

from ...console import warn
from ..images.locating import Locator
from ..labels import number_in
from ..names import IMAGE_SUFFIX, split_mentioned, split_named
from .decoding import NESTED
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
_OTHER_TEXT_TITLES = ("id", "description", "body", "comment", "document", "intent", "sentiment")
_OTHER_IMAGE_TITLES = ("fold", "kfold", "index", "width", "height", "size", "weight", "source")
_FLAG_TITLES = {  # With the splits for true and for false.
    ("val", "train"): ("is valid", "is val", "is validation"),
    ("test", "train"): ("is test",),
    ("train", "test"): ("is train", "is training", "is training image"),
}
_TRUTH = dict.fromkeys(["true", "yes", "1", "1.0"], 0) | dict.fromkeys(["false", "no", "0", "0.0"], 1)
_MOST_SPLIT_VALUES = 12
Taken = Collection[int | None]  # Columns that hold something else.


def table_and_inputs(
    path: Path, locator: Locator | None, input_column: str | None, label_column: str | None = None
) -> tuple[Table, list[int]]:
    """Read a table, and find its column of images, or with no `locator` its one or two columns of texts."""
    given = [name for each in (input_column, label_column) if each for name in (each, *each.split(","))]
    own = _IMAGE_TITLES if locator else chain(_TEXT_TITLES, _OTHER_TEXT_TITLES, *_PAIR_TITLES)
    titles = [*own, *chain(*_LABEL_TITLES), *(name for name in given if not name.isdecimal())]
    table = read_table(path, titles, locator.find if locator else None)
    if input_column and len(table.columns) > 1:
        names = [input_column] if table.titled(input_column) or locator else input_column.split(",")
        if len(names) > 2:
            raise table.unclear("--input-column takes one column, or two with a comma between them.")
        found = [table.chosen(name.strip(), "--input-column") for name in names]
    else:
        found = _image_columns(table, locator) if locator else _text_columns(table)
    for cells in (table.columns[index] for index in found if NESTED in table.columns[index]):
        raise table.fault(cells.index(NESTED), "the text is a list, an object or not UTF-8. Give one string.")
    return table, found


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
    prose = [index for index, cells in enumerate(table.columns) if _is_prose(cells)]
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
            known = {cell for cell in table.columns[column] if cell.lower() in _TRUTH}
            return read(column, {cell: splits[_TRUTH[cell.lower()]] for cell in known}, "true or false")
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


def untitled_label_column(table: Table, taken: Taken, of_images: bool) -> int | None:
    """Find the label by its values. A table of images is there for its labels; one of texts may have none."""
    taken = [*taken, *(table.titled(*_OTHER_IMAGE_TITLES) if of_images else ())]
    counts = {n: len(set(cells)) for n, cells in enumerate(table.columns) if n not in taken and any(cells)}
    # Ids and dates are no labels.
    left = [n for n in counts if 1 < counts[n] <= 0.9 * len(table.lines)] or [*counts] * of_images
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
