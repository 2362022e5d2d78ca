"""`.npz` files of images and labels."""

import zipfile
from pathlib import Path

import numpy as np

from infoprune.errors import InputError, first_line, some

from ..images.arrays import ArrayImages, channels_first
from ..labels import number_labels
from ..splits import MAX_ARCHIVE_BYTES, SPLIT_NAMES, Data, Split
from . import Source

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
        raise InputError(f"{path} is not an .npz of plain arrays ({first_line(error)}).") from error

    def find(kinds: tuple[str, ...], splits: tuple[str, ...]) -> np.ndarray | None:
        keys = [key for kind in kinds for split in splits for key in (f"{kind}_{split}", f"{split}_{kind}")]
        return next((arrays[key] for key in keys or kinds if key in arrays), None)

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
        raise InputError(f"{path} needs arrays x and y, or x_train and y_train. It has: {some(arrays, 6)}.")
    classes, numbers = number_labels(labels, arrays.get("classes"), path)
    pixels = _as_pixels(images, path)
    return Data(classes, {name: Split.whole(ArrayImages(pixels[name]), numbers[name]) for name in images})


def _as_pixels(images: dict[str, np.ndarray], path: Path) -> dict[str, np.ndarray]:
    """uint8 for values in [0, 1] or [0, 255]. Other floats are taken to be normalised already."""
    if not all(each.dtype.kind in "biuf" and np.isfinite(each).all() for each in images.values()):
        raise InputError(f"{path}: images must be finite numbers.")
    first = next(iter(images.values()))
    low, high = first.min(), first.max()
    if first.dtype == np.uint8 and all(each.dtype == np.uint8 for each in images.values()):
        return images
    if low < 0 or (high > 255 and first.dtype != np.uint16):
        return {name: each.astype(np.float32) for name, each in images.items()}
    scale = 255 if high <= 1 else 1 if high <= 255 else 255 / 65535
    for name, each in images.items():
        if each.min() < 0 or each.max() * float(scale) > 2 * 255:
            raise InputError(f"{path}: the {name} images are scaled differently from the others.")
    return {
        name: (each * np.float32(scale)).round().clip(0, 255).astype(np.uint8)
        for name, each in images.items()
    }
