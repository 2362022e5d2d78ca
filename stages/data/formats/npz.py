"""`.npz` files of images and labels."""

import zipfile
from pathlib import Path

import numpy as np

from infoprune.errors import InputError, first_line, raise_if_out_of_memory, some

from ...console import warn
from ..images.arrays import ArrayImages, channels_first
from ..labels import labelled
from ..names import SPLIT_NAMES
from ..splits import MAX_ARCHIVE_BYTES, Data
from . import Source

_TOLERANCE = 0.02  # Of the range: resizing and rounding overshoot it a little.
_IMAGE_KEYS = ("x", "images", "data", "imgs")
_LABEL_KEYS = ("y", "labels", "targets")


def read(source: Source) -> Data | None:
    """`x_train`, `y_train`, `x_val`, … or just `x` and `y`."""
    path, role = source.path, source.role
    if not path.is_file() or path.suffix.lower() != ".npz":
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(entry.file_size for entry in archive.infolist())
        if unpacked > MAX_ARCHIVE_BYTES:
            raise InputError(
                f"{path} unpacks to {unpacked / 2**30:.0f} GiB, over the limit of 16. Use a folder."
            )
        with np.load(path, allow_pickle=False) as archive:
            arrays = {key.lower(): archive[key] for key in archive.files}
    except InputError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        raise InputError(f"{path} is not an .npz of plain arrays ({first_line(error)}).") from error

    names = list(arrays)

    def find(kinds: tuple[str, ...], splits: tuple[str, ...]) -> np.ndarray | None:
        keys = [key for kind in kinds for split in splits for key in (f"{kind}_{split}", f"{split}_{kind}")]
        return next((arrays.pop(key) for key in keys or kinds if key in arrays), None)

    pairs = {
        name: (find(_IMAGE_KEYS, words), find(_LABEL_KEYS, words)) for name, words in SPLIT_NAMES.items()
    }
    if pairs[role][0] is None:
        pairs[role] = find(_IMAGE_KEYS, ()), find(_LABEL_KEYS, ())
    images, labels = {}, {}
    for name, (x, y) in pairs.items():
        if x is None:
            continue
        if y is None or not x.size or y.shape not in ((len(x),), (len(x), 1)):
            found = "none" if y is None else f"shape {y.shape}"
            raise InputError(
                f"{path}: the {name} images of shape {x.shape} need one label each; found {found}."
            )
        if x.ndim not in (3, 4):
            raise InputError(
                f"{path}: images must be [n, h, w], [n, h, w, c] or [n, c, h, w], not {x.shape}."
            )
        images[name], labels[name] = channels_first(x), y.ravel()
    if not images:
        raise InputError(f"{path} needs arrays x and y, or x_train and y_train. It has: {some(names, 6)}.")
    classes = arrays.pop("classes", None)
    if arrays:
        warn(f"Arrays in {path} that are not used: {some(arrays, 6)}.")
    pixels = _as_pixels(images, path)
    return labelled({name: (ArrayImages(pixels[name]), labels[name]) for name in images}, path, classes)


def _as_pixels(images: dict[str, np.ndarray], path: Path) -> dict[str, np.ndarray]:
    """uint8 for values in [0, 1] or [0, 255]. Other floats are taken to be normalised already."""
    if not all(each.dtype.kind in "biuf" and np.isfinite(each).all() for each in images.values()):
        raise InputError(f"{path}: images must be finite numbers.")
    tops = {name: _top_of_scale(each) for name, each in images.items()}
    if len(set(tops.values())) > 1:
        ranges = ", ".join(f"{name} from {each.min():g} to {each.max():g}" for name, each in images.items())
        raise InputError(f"{path}: the splits are scaled differently: {ranges}. Save them all on one scale.")
    if all(each.dtype == np.uint8 for each in images.values()):
        return images
    if (top := next(iter(tops.values()))) is None:
        return {name: each.astype(np.float32) for name, each in images.items()}
    return {
        name: (each * np.float32(255 / top)).round().clip(0, 255).astype(np.uint8)
        for name, each in images.items()
    }


def _top_of_scale(images: np.ndarray) -> int | None:
    low, high = float(images.min()), float(images.max())
    tops = (1, 255, 65535) if images.dtype == np.uint16 else (1, 255)
    top = next((top for top in tops if high <= top * (1 + _TOLERANCE)), None)
    return top if low >= -_TOLERANCE * high else None
