"""Images held in arrays, and `.npz` files of them."""

import hashlib
import zipfile
from pathlib import Path

import numpy as np
import torch

from infoprune.errors import InputError, first_line, some

from .base import MAX_ARCHIVE_BYTES, Data, Images, Reader, Split
from .preprocessing import Preprocessing

_IMAGE_KEYS = ("x", "images", "data", "imgs")
_LABEL_KEYS = ("y", "labels", "targets")
SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


class ArrayImages(Images):
    """Kept at their own size; a batch is resized when it is read."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))
        self.normalised = self.pixels.is_floating_point()

    def shape(self) -> tuple[int, int, int]:
        _, channels, height, width = self.pixels.shape
        return channels, height, width

    def fingerprint(self) -> str:
        return hashlib.sha256(self.pixels.numpy().data).hexdigest() + str(self.shape())

    def open(self, preprocessing: Preprocessing, cache: Path, device: torch.device) -> Reader:
        return Reader.resident(self.pixels, device)


def read_npz(path: Path, role: str) -> Data:
    """`x_train`, `y_train`, `x_val`, … or just `x` and `y`, which are taken as the split `role`."""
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
        images[name], labels[name] = _channels_first(x, path), y.ravel()
    if not images:
        raise InputError(f"{path} needs arrays x and y, or x_train and y_train. It has: {some(arrays, 6)}.")
    classes, numbers = number_labels(labels, arrays.get("classes"), path)
    pixels = _as_pixels(images, path)
    return Data(classes, {name: Split.whole(ArrayImages(pixels[name]), numbers[name]) for name in images})


def number_labels(
    labels: dict[str, np.ndarray], names: np.ndarray | list[str] | None, origin: object
) -> tuple[list[str], dict[str, np.ndarray]]:
    """Whole numbers stay as they are; text is numbered in the order of `names`, else sorted."""
    classes = None if names is None else [str(name) for name in names]
    joined = np.concatenate(list(labels.values()))
    if joined.dtype.kind in "US":
        present = np.unique(joined.astype(str)).tolist()
        classes = classes or present
        if unknown := set(present) - set(classes):
            raise InputError(f"{origin} has labels that are not among its classes: {some(sorted(unknown))}.")
        number = {name: index for index, name in enumerate(classes)}
        return classes, {name: np.array([number[y] for y in ys.astype(str)]) for name, ys in labels.items()}
    most = len(classes) if classes else 10**6
    if joined.dtype.kind not in "biuf" or not np.all((joined >= 0) & (joined < most) & (joined % 1 == 0)):
        raise InputError(f"{origin}: labels must be text, or whole numbers from 0 to {most - 1}.")
    return classes or [str(number) for number in range(int(joined.max()) + 1)], labels


def _channels_first(images: np.ndarray, path: Path) -> np.ndarray:
    if images.ndim == 3:
        return images[:, None]
    if images.ndim != 4:
        raise InputError(
            f"{path}: images must be [n, h, w], [n, h, w, c] or [n, c, h, w], not {images.shape}."
        )
    return images.transpose(0, 3, 1, 2) if images.shape[3] < images.shape[1] else images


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
