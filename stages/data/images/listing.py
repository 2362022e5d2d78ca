"""The files in a folder, without what systems and tools leave there."""

import os
from pathlib import Path

from ..names import TABLE_SUFFIXES

_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
# Labels and notes that are kept beside images. Any other file must be an image.
_NOTES = {*TABLE_SUFFIXES, ".xml", ".md", ".yaml", ".yml", ".xmp", ".py", ".ipynb", ".log"}


def entries(folder: Path, folders: bool) -> list[Path]:
    with os.scandir(folder) as entries:
        names = [
            entry.name
            for entry in entries
            if entry.is_dir() == folders
            and entry.name[0] != "."
            and entry.name[:2] != "~$"
            and entry.name.lower() not in _CLUTTER
        ]
    return [folder / name for name in sorted(names)]


def tables_in(folder: Path, json: bool = False) -> list[Path]:
    """List a folder's tables. Beside images, a .json file is mostly something else."""
    suffixes = {*TABLE_SUFFIXES} - (set() if json else {".json"})
    return [path for path in entries(folder, folders=False) if path.suffix.lower() in suffixes]


def own_images(folder: Path) -> list[Path]:
    files = entries(folder, folders=False)
    return [
        path for path in files if path.suffix.lower() not in _NOTES and path.name not in ("LICENSE", "README")
    ]


def images_below(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    if (real := folder.resolve()) in above:
        return []  # A link back to a folder that is being listed.
    below = (images_below(child, above | {real}) for child in entries(folder, folders=True))
    return [*own_images(folder), *(path for paths in below for path in paths)]
