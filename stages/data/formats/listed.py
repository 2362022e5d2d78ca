"""Images or texts that tables list: one table, or a folder with one for each split."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from infoprune.errors import InputError, some

from ...console import say, warn
from ...text import read_text
from ...workers.process import collector_paused
from ..classes import in_class_order
from ..images.files import FileImages
from ..images.listing import entries, tables_in
from ..images.locating import Locator
from ..labels import Wanted, is_mark, labelled, number_in, unlabelled, values_of
from ..names import SPLIT_NAMES, TABLE_SUFFIXES, split_mentioned, split_named
from ..splits import Data, Split
from ..tables import columns
from ..tables.decoding import MAX_TABLE_BYTES, NESTED
from ..tables.lists import TRUTH, Listed, Words
from ..tables.queries import repeats_queries
from ..tables.table import EmptyTableError, Table
from ..targets import READERS, Given, task_of
from ..texts.tokens import Texts
from . import Source

_NAME_FILES = ("labels.txt", "classes.txt")
_TASK_FOR = {"labels": "multilabel", "scores": "regress", "one": "regress", "tokens": "tag"}


class _Entry(NamedTuple):
    split: str
    input: Any  # An image's path, or one or two texts.
    label: str
    table: Table
    row: int


def read_texts(source: Source) -> Data:
    if source.path.is_file():
        return _read(source, [(source.role, source.path)], None)
    tables = [each for each in tables_in(source.path, json=True) if each.name not in _NAME_FILES]
    if not (found := _by_split(tables, among_words=True)) and len(tables) != 1:
        raise InputError(
            f"The model reads text, so {source.path} must hold tables named train, val or test "
            f"({', '.join(TABLE_SUFFIXES)}). Or pass the files themselves as --data, --val and --test."
        )
    return _read(source, found or [(source.role, tables[0])], None)


def read_images(source: Source) -> Data | None:
    """Read a table, or a folder whose tables cover every split that its class folders do."""
    root = source.path
    if root.is_file():
        is_table = root.suffix.lower() in TABLE_SUFFIXES
        return _read(source, [(source.role, root)], Locator(root.parent)) if is_table else None
    tables = _by_split(tables_in(root))
    listed = {split for split, _ in tables}
    folders = {path: split for path in entries(root, folders=True) if (split := split_named(path.name))}
    in_classes = {split for path, split in folders.items() if entries(path, folders=True)}
    if not listed & {"train", source.role} or ("train" in in_classes and in_classes - listed):
        return None
    if others := [path for path, split in folders.items() if split not in listed]:
        warn(f"No table is named for {some(others)}. Pass such images with --val or --test.")
    return _read(source, tables, Locator(root))


def _by_split(tables: list[Path], among_words: bool = False) -> list[tuple[str, Path]]:
    """Pick the tables that are named for a split. Shards such as train-00000-of-00002 go together."""
    stems, found = {path: re.sub(r"-\d+-of-\d+.*", "", path.stem) for path in tables}, []
    for split in SPLIT_NAMES:
        paths = [path for path in tables if split_named(stems[path]) == split]
        paths = paths or [path for path in tables if among_words and split_mentioned(stems[path]) == split]
        if len({(stems[path], path.suffix) for path in paths}) > 1:
            raise InputError(f"There are {some(paths)} for one split. Keep one, or pass one as --data.")
        found += [(split, path) for path in paths]
    return found


@collector_paused()
def _read(source: Source, files: list[tuple[str, Path]], locator: Locator | None) -> Any:
    listed: list[_Entry] = []
    names, titles = None, list[str]()
    for role, path in files:
        ranks = source.wanted.task == "rank"
        try:
            table, inputs = columns.table_and_inputs(
                path, locator, source.input_column, source.label_column, ranks
            )
        except EmptyTableError as error:
            if listed or not (locator and source.path.is_dir() and entries(source.path, folders=True)):
                raise
            return warn(f"{error} The folders are read instead.")
        if source.wanted.task == "auto" and not listed:
            source = replace(source, wanted=replace(source.wanted, task=_task_shown(table, inputs, source)))
        found, splits = _label_columns(table, inputs, source, role, titles, bool(locator))
        listed += _entries(table, inputs, found, splits, role, locator, source.wanted)
        if found:
            own = [*map(table.title, found)] if len(found) > 1 else columns.class_names(table, found[0])
            if names and table.names and own != names:
                raise InputError(f"{path} numbers its classes unlike the other tables. Save all in one way.")
            names, titles = (
                names or own,
                titles or [table.header[n] for n in found if table.header and table.header[n]],
            )
    if not locator and len({len(each.input) for each in listed}) > 1:
        raise InputError(f"{source.path} has single texts in one table and pairs in another.")
    return _data(_once_each(listed) if locator else listed, names, source, bool(locator))


def _task_shown(table: Table, inputs: list[int], source: Source) -> str:
    """Name the task if the table is laid out for one."""
    if isinstance(table.columns[inputs[0]][0], Words) and columns.tag_column(table, inputs) is not None:
        return "tag"
    gives, given = source.wanted.gives, table.titled(source.label_column) if source.label_column else []
    column = given[0] if given else columns.titled_label_column(table)
    cells = () if column is None else {*table.columns[column]}
    are_grades = all(number_in(cell) is not None or cell.lower() in TRUTH or is_mark(cell) for cell in cells)
    can_rank = gives in ("one", "scores", "embedding") or (gives is None and table.titled("relevance"))
    are_answers = any({*table.columns[n]} == {"1"} for n in table.titled("relevance"))
    return "rank" if can_rank and are_grades and (are_answers or repeats_queries(table, inputs)) else "auto"


def _label_columns(
    table: Table, inputs: list[int], source: Source, role: str, titles: list[str], of_images: bool
) -> tuple[list[int], list[str]]:
    """Find the labels' columns, and each row's split. An earlier table had its labels under `titles`."""
    wanted, given = source.wanted, source.label_column
    task = _TASK_FOR.get(str(wanted.gives), "auto") if wanted.task == "auto" else wanted.task
    usual = columns.tag_column(table, inputs) if task == "tag" else None
    usual = columns.titled_label_column(table) if usual is None else usual
    found, same = [] if usual is None else [usual], [n for title in titles for n in table.titled(title)[:1]]
    is_settled = bool(titles and table.header and (same or role == "test"))
    if is_settled:  # A competition's test table may have other columns only.
        if same and len(same) < len(titles):
            raise table.unclear(f"it lacks some of the other tables' columns of labels ({some(titles)}).")
        found = same or found
    elif given:
        names = [given] if table.titled(given) else given.split(",")
        found = [table.chosen(name.strip(), "--label-column") for name in names]
    split, splits = columns.split_column(table, [*inputs, *found])
    if wanted.reads == "none":
        return [], splits
    found = [n for n in found if n not in inputs]
    if found or is_settled:
        return found, splits
    if (found := columns.task_columns(table, [*inputs, split], task, wanted)) or (
        task == "rank" and table.header
    ):
        return found, splits
    column = columns.untitled_label_column(table, [*inputs, split], of_images)
    return [] if column is None else [column], splits


def _labels(table: Table, found: list[int], wanted: Wanted) -> list[str]:
    """Give each row's label as one cell. Several columns make a list: of their titles, or of scores."""
    if len(found) < 2:
        return table.columns[found[0]] if found else [""] * len(table.lines)
    own = [table.columns[n] for n in found]
    if wanted.task == "regress" or (wanted.task == "auto" and wanted.gives == "scores"):
        return [Listed.of(list(cells)) for cells in zip(*own, strict=True)]
    labels: list[str] = []
    for row, cells in enumerate(zip(*own, strict=True)):
        flags = [*map(columns.flag_in, cells)]
        for n in (n for n, flag in enumerate(flags) if flag is None and not is_mark(cells[n])):
            cure = "Correct it, or name the labels with --label-column A,B. For scores, give --task regress."
            raise table.fault(row, f"{table.title(found[n])} is {cells[n]!r}, not 1 or 0. {cure}")
        labels.append("-" if None in flags else Listed.of(flags))
    return labels


def _entries(
    table: Table,
    inputs: list[int],
    found: list[int],
    splits: list[str],
    role: str,
    locator: Locator | None,
    wanted: Wanted,
) -> list[_Entry]:
    count, labels = len(table.lines), _labels(table, found, wanted)
    where = (
        f"the labels are in column {some(map(table.title, found))}" if any(labels) else "no labels are used"
    )
    values: list[Any] = list(zip(*(table.columns[index] for index in inputs), strict=True))
    if locator:
        values = _paths(
            table, inputs[0], splits or [split_mentioned(table.path.stem) or role] * count, locator
        )
        if not found and len({path.parent.name for path in values}) > 1:
            labels, where = [path.parent.name for path in values], "any labels are the images' folders"
    elif empty := [line for line, texts in zip(table.lines, values, strict=True) if not any(texts)]:
        warn(f"{table.path} has empty texts, which are used as they are. Their lines: {some(empty)}.")
    if len(table.columns) > 1 or any(labels):
        say(f"{table.path.name}: the inputs are in column {' and '.join(map(table.title, inputs))}; {where}")
    if NESTED in labels:
        raise table.fault(labels.index(NESTED), "a label must be a name, a number or a flat list of those.")
    return list(map(_Entry, splits or [role] * count, values, labels, [table] * count, range(count)))


def _paths(table: Table, column: int, splits: list[str], locator: Locator) -> list[Path]:
    cells = table.columns[column]
    found = locator.find_all(cells, splits, table.path.stem)
    if missing := [row for row, paths in enumerate(found) if not paths]:
        more = f" {len(missing) - 1:,} more are missing." if len(missing) > 1 else ""
        raise table.fault(missing[0], f"there is no image {cells[missing[0]]!r} below {locator.root}.{more}")
    for row in (row for row, paths in enumerate(found) if len(paths) > 1):
        raise table.fault(row, f"{cells[row]!r} could be {some(found[row])}. Give more of its path.")
    return [paths[0] for paths in found]


def _once_each(listed: list[_Entry]) -> list[_Entry]:
    """Keep each image once in a split, sorted, so that the order of rows decides nothing."""
    seen: dict[tuple[str, Path], _Entry] = {}
    for each in listed:
        if (first := seen.setdefault(each[:2], each)).label != each.label:
            line = first.table.lines[first.row]
            raise each.table.fault(each.row, f"{each.input.name} has another label on line {line}.")
    return sorted(seen.values(), key=lambda each: str(each.input))


def _data(listed: list[_Entry], names: list[str] | None, source: Source, of_images: bool) -> Data:
    splits = {split: own for split in SPLIT_NAMES if (own := [e for e in listed if e.split == split])}
    samples = {
        name: (FileImages if of_images else Texts)([e.input for e in own]) for name, own in splits.items()
    }
    listed = [each for own in splits.values() for each in own]
    cells, wanted = [each.label for each in listed], source.wanted
    if not any(cells) and wanted.task != "rank":
        if of_images and wanted.reads != "none":
            raise InputError(f"{source.path} has no labels. Add them, or give --task match.")
        return unlabelled(samples)
    task = task_of(cells, wanted)
    for own in splits.values() if task != "multilabel" else ():  # There, an empty cell is an empty list.
        if 0 < len(empty := [each for each in own if not each.label]) < len(own):
            raise empty[0].table.fault(
                empty[0].row, "this sample has no label. Add one, or write - to leave it out."
            )
    are_numbers = any(number_in(cell) is not None and cell != "-1" for cell in set(cells))
    if wanted.reads == "classes" and not task:
        cells = values_of(cells, lambda n, text: listed[n].table.fault(listed[n].row, text), wanted)
    labels = iter(cells)
    pairs = {name: (samples[name], [next(labels) for _ in own]) for name, own in splits.items()}

    def place(split: str, index: int) -> str:
        _, _, _, table, row = splits[split][index]
        return f"{'' if source.path.is_file() else table.path.name} line {table.lines[row]}".strip()

    if task:
        return _with_names(
            READERS[task](Given(pairs, source.path, names, place), wanted), listed[0].table, wanted
        )
    fits = names and (are_numbers or set(names) <= set(cells))
    data = labelled(pairs, source.path, names if fits else None, wanted, place)
    for name, split in data.splits.items() if "train" in data.splits else ():
        if len(unknown := np.setdiff1d(split.labels, data.splits["train"].labels)):
            shown = some(data.classes[label] for label in unknown)
            raise InputError(f"{source.path} has {name} labels that no training sample has: {shown}.")
    return _in_folder_order(data, are_numbers) if of_images and data.classes else data


def _with_names(data: Data, table: Table, wanted: Wanted) -> Data:
    """Name numbered labels as a file beside the table does, with one a line."""
    paths = [
        path for name in _NAME_FILES if (path := table.path.with_name(name)).is_file() and path != table.path
    ]
    if not (data.numbered and paths) or wanted.classes:
        return data
    say(f"{paths[0].name}: the names of the labels")
    lines = read_text(paths[0], MAX_TABLE_BYTES).splitlines()
    return in_class_order(data, [*filter(None, map(str.strip, lines))], str(paths[0]))


def _in_folder_order(data: Data, are_numbers: bool) -> Data:
    """Sort the images by label, so that a table gives the same run as class folders do."""
    splits = {}
    for name, split in data.splits.items():
        assert isinstance(split.samples, FileImages)
        keys = split.labels if are_numbers else np.array(data.classes)[split.labels]
        kept = split.subset(np.argsort(keys, kind="stable"))
        splits[name] = Split.whole(FileImages([split.samples.paths[row] for row in kept.rows]), kept.labels)
    return replace(data, splits=splits)
