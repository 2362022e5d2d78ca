"""Image folders as people keep them."""

import csv
from collections import Counter
from pathlib import Path

import numpy as np

from infoprune.errors import InputError, some

from ...console import warn
from ..classes import places_by_name
from ..images.files import FileImages
from ..images.listing import entries, images_below, own_images, tables_in
from ..labels import unlabelled
from ..names import IMAGE_SUFFIX, SPLIT_NAMES, likeness, split_mentioned, split_named
from ..splits import Data, Split
from . import Source

Listing = dict[str, list[Path]]


def read_flat(source: Source) -> Data | None:
    """Read images with no labels, unless labels are wanted and something beside them could give some."""
    if not source.path.is_dir():
        return None
    folders = _split_folders(source.path) or {source.role: source.path}
    tables = [each for each in tables_in(source.path) if each.stem.upper() not in ("README", "LICENSE")]
    has_labels = tables or any(entries(each, folders=True) for each in folders.values())
    if (source.wanted.reads != "none" and has_labels) or any(split_named(each.stem) for each in tables):
        return None
    found = {split: images_below(folder) for split, folder in folders.items()}
    if not all(any(IMAGE_SUFFIX.search(path.name) for path in paths) for paths in found.values()):
        return None
    return unlabelled({split: FileImages(paths) for split, paths in found.items()})


def read(source: Source) -> Data | None:
    """Read a folder of split folders, or of class folders."""
    if not source.path.is_dir():
        return None
    root, kaggle = source.path, source.path / "ILSVRC" / "Data" / "CLS-LOC"
    root = kaggle if kaggle.is_dir() else root
    while not (folders := _split_folders(root)) and (inner := _only_child(root)):
        root = inner  # An archive that unpacked into a folder of its own.
    folders = folders or {source.role: root}
    listings = {
        name: listing
        for name, folder in folders.items()
        if (listing := _list_split(folder, name == "test" and "train" in folders, root))
    }
    classes = sorted(listings.get("train") or {name for listing in listings.values() for name in listing})
    _warn_of_other_readings(next(iter(listings.values())), classes, root)
    return Data(classes, {name: _as_split(name, listing, classes) for name, listing in listings.items()})


def _only_child(folder: Path) -> Path | None:
    children = entries(folder, folders=True)
    return children[0] if len(children) == 1 and entries(children[0], folders=True) else None


def _split_folders(root: Path) -> dict[str, Path]:
    children = entries(root, folders=True)
    found: dict[str, list[Path]] = {}
    for name, words in SPLIT_NAMES.items():
        exact = [each for each in children if each.name.lower() in words]
        # Among vehicles, `bullet_train` is a class: it holds images, not class folders.
        near = [each for each in children if split_named(each.name) == name]
        near = near or [
            each for each in children if split_mentioned(each.name) == name and entries(each, True)
        ]
        found[name] = exact or near
    used = [folder for folders in found.values() for folder in folders]
    nested = [name for name in found if any(entries(folder, folders=True) for folder in found[name])]
    is_plain = any(split_named(folder.name) for folder in found["train"])
    if not (len(used) == len(children) or len(nested) > 1 or ("train" in nested and is_plain)):
        return {}
    for folders in found.values():
        if len(folders) > 1:
            raise InputError(f"{root} has both {folders[0].name} and {folders[1].name}. Keep one of them.")
    if unused := [each.name for each in children if each not in used]:
        warn(f"Folders beside the splits of {root} are not used: {some(unused, 5)}. See --val and --test.")
    # Archives of one split often unpack into a folder of the same name.
    inner = {folder: each for folder in used if (each := _only_child(folder)) and split_mentioned(each.name)}
    return {name: inner.get(folders[0], folders[0]) for name, folders in found.items() if folders}


def _list_split(folder: Path, optional: bool, root: Path) -> Listing:
    if annotations := _annotations(folder):
        listing: Listing = {}
        for path in images_below(folder):
            if path.stem not in annotations:
                raise InputError(f"{path} has no label in the annotations of {folder}.")
            listing.setdefault(annotations[path.stem], []).append(path)
        return listing
    children = entries(folder, folders=True)
    listing = {child.name: images_below(child) for child in children if list(children) != [folder / "images"]}
    if not any(listing.values()):
        if not optional:
            tables = [path for each in (root, folder) for path in tables_in(each)]
            hint = f"such as {some(dict.fromkeys(tables))}" if tables else "of files and labels"
            raise InputError(
                f"{folder} has no class folders with images. Expected {folder}/CLASS/image.jpg. "
                f"For images in one folder, pass a table {hint}, as --data, --val or --test. With no "
                "labels, pass --task match."
            )
        warn(f"{folder} has no class folders, so it has no labels and is not used.")
        return {}
    if loose := own_images(folder):
        warn(f"Files outside any class folder are not used: {some(loose)}.")
    return listing


def _warn_of_other_readings(listing: Listing, classes: list[str], root: Path) -> None:
    inner = {name: {path.parent for path in paths} for name, paths in listing.items()}
    if any(len(folders) > 1 for folders in inner.values()):
        finest = sorted({folder.name for folders in inner.values() for folder in folders})
        tables = some(path.name for path in tables_in(root))
        cure = f"pass a table as --data, such as {tables}" if tables else "pass a table of labels as --data"
        warn(
            f"The class folders hold further folders. The top level is taken: {len(classes)} classes "
            f"({some(classes)}). The innermost folders would give {len(finest)} ({some(finest)}). For those, "
            f"{cure}."
        )
    alike = Counter(likeness(name) for name in classes if len(name) > 1)
    if twins := [ascii(name) for name in classes if alike[likeness(name)] > 1]:
        warn(
            "These count as different classes, but differ only by case, spacing or Unicode form: "
            f"{some(twins, 6)}."
        )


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
    places = dict(zip(listing, places_by_name(list(listing), classes), strict=True))
    if unknown := [each for each, paths in listing.items() if paths and places[each] is None]:
        raise InputError(f"The {name} images have classes that the training images lack: {some(unknown)}.")
    ordered = sorted((each for each in listing if listing[each]), key=lambda each: places[each] or 0)
    labels = np.repeat([places[each] or 0 for each in ordered], [len(listing[each]) for each in ordered])
    return Split.whole(FileImages([path for each in ordered for path in listing[each]]), labels)
