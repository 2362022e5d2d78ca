"""One table of images: the file, label and split of each row."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from infoprune.errors import some

from ...console import say, warn
from ..columns import check_labels, class_order, label_column, splits_in, titled_label_column
from ..names import IMAGE_SUFFIX, split_mentioned
from ..tables import EmptyTableError, Table, read_table
from .locating import Locator

_INPUT_TITLES = ("image", "image id", "image name", "image path", "img", "file", "file name", "path", "id")
_SAMPLED_ROWS = 50


class Entry(NamedTuple):
    split: str
    path: Path
    label: str


class ImageList(NamedTuple):
    entries: list[Entry]
    label_title: str | None
    class_order: list[str] | None


@dataclass(frozen=True)
class ListReader:
    locator: Locator
    input_column: str | None  # As the user gave them.
    label_column: str | None

    def read(self, path: Path, role: str, label_title: str | None = None) -> ImageList:
        """`label_title` is that of the training table, for this one to follow."""
        table, inputs = self.with_inputs(read_table(path))
        given = (
            table.chosen(self.label_column, "--label-column")
            if self.label_column and not (role == "test" and label_title)
            else None
        )
        split, splits = splits_in(table, [inputs, given])
        column = given if given is not None else self._label_column(table, [inputs, split], role, label_title)
        named = splits or [split_mentioned(path.stem) or role] * len(table.lines)
        paths = self._paths(table, inputs, named)
        if column is None:  # A bare list of paths.
            labels = [each.parent.name for each in paths]
            labels = labels if len(set(labels)) > 1 else [""] * len(paths)
        else:
            check_labels(table, column)
            labels = table.columns[column]
        title = table.header[column] if table.header and column is not None else None
        entries = _usable(table, list(map(Entry, splits or [role] * len(paths), paths, labels)))
        if entries:
            where = "the images' folders" if column is None else f"in column {title or column + 1}"
            say(f"{path.name}: the labels are {where} (--label-column picks another)")
        return ImageList(entries, title, None if column is None else class_order(table, column))

    def _label_column(
        self, table: Table, taken: list[int | None], role: str, title: str | None
    ) -> int | None:
        if title and (followed := table.titled(title)):
            return followed[0]
        # A competition's test table may have other columns only.
        if title and table.header and role == "test":
            return titled_label_column(table)
        return label_column(table, taken)

    def with_inputs(self, table: Table) -> tuple[Table, int]:
        """The column of images, and the table with any rows put back that name one but looked like titles."""
        column = (
            table.chosen(self.input_column, "--input-column") if self.input_column else self._inputs(table)
        )
        if table.lines and not IMAGE_SUFFIX.search(table.columns[column][0]):
            for line, cells in table.above:
                if column < len(cells) and self.locator.find(cells[column]):
                    return read_table(table.path, line), column
        return table, column

    def _inputs(self, table: Table) -> int:
        step = max(1, len(table.lines) // _SAMPLED_ROWS)
        sampled = dict(enumerate(cells[::step] for cells in table.columns))
        # The cheap sign comes first: looking a name up needs a list of every file.
        found = [
            n for n, cells in sampled.items() if 2 * len([*filter(IMAGE_SUFFIX.search, cells)]) > len(cells)
        ]
        if len(found) != 1:
            hits = {
                n: len({tuple(self.locator.find(cell)) for cell in sampled[n]} - {()})
                for n in found or sampled
            }
            found = [n for n in table.titled(*_INPUT_TITLES) if hits.get(n)]
            found = found if len(found) == 1 else [n for n in hits if 0 < hits[n] == max(hits.values())]
        if not found:
            raise EmptyTableError(table.unclear(f"no column names images in or below {self.locator.root}."))
        if len(found) > 1:
            raise table.unclear("several columns may name the image. Name one with --input-column.")
        return found[0]

    def _paths(self, table: Table, column: int, splits: list[str]) -> list[Path]:
        cells = table.columns[column]
        found = self.locator.find_all(cells, splits, table.path.stem)
        if missing := [row for row, paths in enumerate(found) if not paths]:
            more = f" {len(missing) - 1:,} more are missing." if len(missing) > 1 else ""
            problem = f"there is no image {cells[missing[0]]!r} in or below {self.locator.root}.{more}"
            raise table.fault(missing[0], problem)
        for row, paths in enumerate(found):
            if len(paths) > 1:
                raise table.fault(row, f"{cells[row]!r} could be {some(paths)}. Give more of its path.")
        return [paths[0] for paths in found]


def _usable(table: Table, entries: list[Entry]) -> list[Entry]:
    """Each image once for each split, without test images that nobody has labelled."""
    test_labels = {each.label for each in entries if each.split == "test"}
    if unlabelled := test_labels in ({""}, {"-1"}):
        warn(f"{table.path} has no labels for its test images, so they are not used.")
    seen: dict[tuple[str, Path], int] = {}
    for row, (split, path, label) in enumerate(entries):
        if not label and not (unlabelled and split == "test"):
            raise table.fault(row, f"{path.name} has no label.")
        first = seen.setdefault((split, path), row)
        if entries[first].label != label:
            raise table.fault(row, f"{path.name} has another label on line {table.lines[first]}.")
    if repeats := len(entries) - len(seen):
        warn(f"{table.path} repeats {repeats:,} of its rows. Each image is used once.")
    return [entries[row] for (split, _), row in seen.items() if not (unlabelled and split == "test")]
