"""Image folders as people keep them."""

import csv
import os
from pathlib import Path

import numpy as np

from infoprune.errors import InputError, some

from ...console import warn
from ..images.files import FileImages
from ..splits import SPLIT_NAMES, Data, Split
from . import Source

_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
# Labels and notes that are kept beside images. Any other file must be an image.
_NOTES = {".txt", ".csv", ".tsv", ".json", ".xml", ".md", ".yaml", ".yml", ".xmp", ".py", ".ipynb", ".log"}

Listing = dict[str, list[Path]]


def read(source: Source) -> Data | None:
    return _read_folder(source.path, source.role) if source.path.is_dir() else None


def _read_folder(root: Path, role: str) -> Data:
    """A folder of split folders, or of class folders, which are taken as the split `role`."""
    kaggle = root / "ILSVRC" / "Data" / "CLS-LOC"
    children = _entries(kaggle if kaggle.is_dir() else root, folders=True)
    found = {
        name: [each for each in children if each.name.lower() in words] for name, words in SPLIT_NAMES.items()
    }
    # Among vehicles, `train` is a class: it holds images, not class folders.
    has_train = any(_entries(folder, folders=True) for folder in found["train"])
    has_splits = has_train or (children and sum(map(len, found.values())) == len(children))
    if not has_splits and len(children) == 1 and _entries(children[0], folders=True):
        return _read_folder(children[0], role)  # An archive that unpacked into a folder of its own.
    listings: dict[str, Listing] = {}
    for name, folders in found.items() if has_splits else [(role, [root])]:
        if len(folders) > 1:
            raise InputError(f"{root} has both {folders[0].name} and {folders[1].name}. Keep one of them.")
        if folders and (listing := _list_split(folders[0], optional=name == "test" and bool(found["train"]))):
            listings[name] = listing
    classes = sorted(next(iter(listings.values())))
    if "train" not in listings:
        classes = sorted({name for listing in listings.values() for name in listing})
    return Data(classes, {name: _as_split(name, listing, classes) for name, listing in listings.items()})


def _entries(folder: Path, folders: bool) -> list[Path]:
    with os.scandir(folder) as entries:
        names = [
            entry.name
            for entry in entries
            if entry.is_dir() == folders and entry.name[0] != "." and entry.name.lower() not in _CLUTTER
        ]
    return [folder / name for name in sorted(names)]


def _own_images(folder: Path) -> list[Path]:
    files = _entries(folder, folders=False)
    return [
        path for path in files if path.suffix.lower() not in _NOTES and path.name not in ("LICENSE", "README")
    ]


def _images_below(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    if (real := folder.resolve()) in above:
        return []  # A link back to a folder that is being listed.
    below = (_images_below(child, above | {real}) for child in _entries(folder, folders=True))
    return [*_own_images(folder), *(path for paths in below for path in paths)]


def _list_split(folder: Path, optional: bool) -> Listing:
    if annotations := _annotations(folder):
        listing: Listing = {}
        for path in _images_below(folder):
            if path.stem not in annotations:
                raise InputError(f"{path} has no label in the annotations of {folder}.")
            listing.setdefault(annotations[path.stem], []).append(path)
        return listing
    children = _entries(folder, folders=True)
    listing = {
        child.name: _images_below(child) for child in children if list(children) != [folder / "images"]
    }
    if not any(listing.values()):
        if not optional:
            raise InputError(f"{folder} has no class folders with images. Expected {folder}/CLASS/image.jpg.")
        warn(f"{folder} has no class folders, so it has no labels and is not used.")
        return {}
    if loose := _own_images(folder):
        warn(f"Files outside any class folder are not used: {some(loose)}.")
    return listing


def _annotations(folder: Path) -> dict[str, str]:
    """Labels by file stem for the flat validation folders of Tiny ImageNet and Kaggle's ImageNet."""
    if (tiny := folder / "val_annotations.txt").is_file():
        rows = (line.split() for line in tiny.read_text("utf-8-sig").splitlines())
        return {Path(row[0]).stem: row[1] for row in rows if len(row) > 1}
    for parent in folder.parents[:4] if folder.name == "val" else ():
        if (solution := parent / "LOC_val_solution.csv").is_file():
            lines = solution.read_text("utf-8-sig").splitlines()[1:]
            return {row[0]: row[1].split()[0] for row in csv.reader(lines) if len(row) > 1}
    return {}


def _as_split(name: str, listing: Listing, classes: list[str]) -> Split:
    if unknown := [each for each, paths in listing.items() if paths and each not in classes]:
        raise InputError(f"The {name} images have classes that the training images lack: {some(unknown)}.")
    paths = [path for each in classes for path in listing.get(each, [])]
    labels = np.repeat(np.arange(len(classes)), [len(listing.get(each, [])) for each in classes])
    return Split.whole(FileImages(paths), labels)
