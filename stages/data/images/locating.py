"""Finding the image files that a table's cells name."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from ..names import IMAGE_SUFFIX, SPLIT_NAMES, split_mentioned
from .listing import images_below

_TABLE_FOLDERS = {"annotations", "labels", "lists", "meta", "metadata", "splits", "imagesets", "csv"}

Parts = tuple[str, ...]


class Locator:
    """A cell may be a path from the table's folder, its last parts, or a path on another machine.

    It may lack the extension, and differ in letter case, Unicode form, slashes and leading zeros.
    """

    def __init__(self, table_folder: Path) -> None:
        self.folder = table_folder
        self.root = table_folder.parent if table_folder.name.lower() in _TABLE_FOLDERS else table_folder

    def _as_written(self, cell: str) -> Path | None:
        path = os.path.join(self.folder, cell.replace("\\", "/"))  # noqa: PTH118
        return Path(path) if os.path.isfile(path) else None  # noqa: PTH113

    def find(self, cell: str) -> list[Path]:
        return [path] if (path := self._as_written(cell)) else self._looked_up(cell)

    def _looked_up(self, cell: str) -> list[Path]:
        parts = _parts(cell)
        by_tail, by_whole = self._index
        tails = _tails(parts)
        found = by_tail.get(tails[0]) or next((by_whole[tail] for tail in tails if tail in by_whole), [])
        suffix = IMAGE_SUFFIX.search(cell)
        return [path for path in found if not suffix or path.suffix.lower() == suffix[0].lower()]

    def find_all(self, cells: list[str], splits: list[str], table: str) -> list[list[Path]]:
        """Ids may repeat between folders, so rows look only in one named for their table or split."""
        written = [self._as_written(cell) for cell in cells]
        found = [[path] if path else self._looked_up(cell) for cell, path in zip(cells, written, strict=True)]
        if all(written):
            return found
        homes = [
            [path for path in paths if self._is_in(path, split, table)]
            for paths, split in zip(found, splits, strict=True)
        ]
        housed = {split for split, paths in zip(splits, homes, strict=True) if paths}
        for row, (cell, split) in enumerate(zip(cells, splits, strict=True)):
            if written[row] or any(map(split_mentioned, _parts(cell)[:-1])):
                continue
            if split in housed:
                found[row] = homes[row] or [path for path in found[row] if self._is_loose(path)]
            elif split == "val":  # Validation images are often drawn from the training folder.
                found[row] = [path for path in found[row] if not self._is_in(path, "test", "")] or found[row]
        return found

    def _is_in(self, path: Path, split: str, table: str) -> bool:
        folders = path.parts[len(self.root.parts) : -1][:2]
        return table in folders or split in map(split_mentioned, folders)

    def _is_loose(self, path: Path) -> bool:
        return not any(self._is_in(path, split, "") for split in SPLIT_NAMES)

    @cached_property
    def _index(self) -> tuple[dict[str, list[Path]], dict[str, list[Path]]]:
        by_tail, by_whole = defaultdict(list), defaultdict(list)
        for path in images_below(self.root):
            if IMAGE_SUFFIX.search(path.name):
                tails = _tails(_parts("/".join(path.parts[len(self.root.parts) :])))
                by_whole[tails[0]].append(path)
                for tail in tails:
                    by_tail[tail].append(path)
        return by_tail, by_whole


def _tails(parts: Parts) -> list[str]:
    """The whole path first, and the bare name last."""
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _parts(cell: str) -> Parts:
    plain = unicodedata.normalize("NFC", IMAGE_SUFFIX.sub("", cell)).casefold()
    *folders, name = [part for part in re.split(r"[/\\]", plain) if part not in ("", ".", "..")] or [""]
    number = re.fullmatch(r"0*([0-9]+?)(\.0)?", name)
    return (*folders, number[1] if number else name)
