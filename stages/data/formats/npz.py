"""`.npz` files of images and labels."""

import numpy as np

from infoprune.errors import InputError, some

from ...console import warn
from ..images.arrays import ArrayImages, channels_first
from ..names import SPLIT_NAMES
from ..packed import MAX_ARCHIVE_BYTES, check_zip_size, unpacking
from ..splits import Data
from ..targets import Given, with_labels
from . import Source

_IMAGE_KEYS = ("x", "images", "data", "imgs")
_LABEL_KEYS = ("y", "labels", "targets")


def read(source: Source) -> Data | None:
    """Read `x_train`, `y_train`, `x_val`, … or just `x` and `y`."""
    path, role, reads = source.path, source.role, source.wanted.reads
    if not path.is_file() or path.suffix.lower() != ".npz":
        return None
    with unpacking(path, ".npz", ". It must hold plain arrays."):
        check_zip_size(path, MAX_ARCHIVE_BYTES)
        with np.load(path, allow_pickle=False) as archive:
            arrays = {key.lower(): archive[key] for key in archive.files}
    names = list(arrays)

    def find(kinds: tuple[str, ...], splits: tuple[str, ...]) -> np.ndarray | None:
        keys = [key for kind in kinds for split in splits for key in (f"{kind}_{split}", f"{split}_{kind}")]
        return next((arrays.pop(key) for key in keys or kinds if key in arrays), None)

    samples = {}
    for name, words in SPLIT_NAMES.items():
        x, y = find(_IMAGE_KEYS, words), find(_LABEL_KEYS, words)
        if x is None and name == role:
            x, y = find(_IMAGE_KEYS, ()), find(_LABEL_KEYS, ())
        if x is None:
            continue
        if x.ndim not in (3, 4) or not x.size or x.dtype.kind not in "biuf" or not np.isfinite(x).all():
            shapes = "[n, h, w], [n, h, w, c] or [n, c, h, w]"
            raise InputError(f"{path}: images must be finite numbers in {shapes}, not {x.dtype} {x.shape}.")
        if reads != "none" and (y is None or y.shape[:1] != x.shape[:1]):
            found = f"found {'none' if y is None else y.shape}. --task match needs none"
            raise InputError(f"{path}: the {name} images of shape {x.shape} need one label each; {found}.")
        samples[name] = ArrayImages(channels_first(x)), y
    if not samples:
        raise InputError(f"{path} needs arrays x and y, or x_train and y_train. It has: {some(names, 6)}.")
    classes = arrays.pop("classes", None)
    if arrays:
        warn(f"Arrays in {path} that are not used: {some(arrays, 6)}.")
    return with_labels(Given(samples, path, classes), source.wanted)
