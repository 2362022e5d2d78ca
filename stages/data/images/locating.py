"""Finding the image files that a table's cells name."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from ..names import split_mentioned
from .listing import images_below

IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jfif|png|webp|bmp|gif|tiff?|p[pg]m|avif|jp2)$", re.IGNORECASE)
_TABLE_FOLDERS = {"annotations", "labels", "lists", "meta", "metadata", "splits", "imagesets", "csv"}

Parts = tuple[str, ...]


class Locator:
    """A cell may be a path from the table's folder, its last parts, or a path on another machine.

    It may lack the extension, and differ in letter case, Unicode form, slashes and leading zeros.
    """

    def __init__(self, table_folder: Path) -> None:
        self.folder = table_folder
        self.root = table_folder.parent if table_folder.name.lower() in _TABLE_FOLDERS else table_folder

    def as_written(self, cell: str) -> Path | None:
        path = os.path.join(self.folder, cell.replace("\\", "/"))  # noqa: PTH118
        return Path(path) if os.path.isfile(path) else None  # noqa: PTH113

    def find(self, cell: str) -> list[Path]:
        if path := self.as_written(cell):
            return [path]
        parts = _parts(cell)
        by_tail, by_whole = self._index
        longer = (by_whole[parts[start:]] for start in range(1, len(parts)) if parts[start:] in by_whole)
        found = by_tail.get(parts) or next(longer, [])
        suffix = IMAGE_SUFFIX.search(cell)
        return [path for path in found if not suffix or path.suffix.lower() == suffix[0].lower()]

    def split_of(self, path: Path) -> str | None:
        """The split that the file's outermost folder is named for."""
        parts = path.parts[len(self.root.parts) : -1]
        return next(filter(None, map(split_mentioned, parts[:2])), None)

    @cached_property
    def _index(self) -> tuple[dict[Parts, list[Path]], dict[Parts, list[Path]]]:
        by_tail, by_whole = defaultdict(list), defaultdict(list)
        for path in images_below(self.root):
            if IMAGE_SUFFIX.search(path.name):
                parts = _parts("/".join(path.parts[len(self.root.parts) :]))
                by_whole[parts].append(path)
                for start in range(len(parts)):
                    by_tail[parts[start:]].append(path)
        return by_tail, by_whole


def _parts(cell: str) -> Parts:
    plain = unicodedata.normalize("NFC", IMAGE_SUFFIX.sub("", cell)).casefold()
    *folders, name = [part for part in re.split(r"[/\\]", plain) if part not in ("", ".", "..")] or [""]
    number = re.fullmatch(r"0*([0-9]+?)(\.0)?", name)
    return (*folders, number[1] if number else name)
