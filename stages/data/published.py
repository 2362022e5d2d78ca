"""Public data sets, read from their official files."""

import gzip
import pickle
import shutil
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np

from infoprune.errors import InputError, first_line

from ..console import say
from .arrays import ArrayImages
from .base import MAX_ARCHIVE_BYTES, Data, Split

_DIGITS = [str(digit) for digit in range(10)]
_CLOTHES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"]
_CLOTHES += ["Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
_IDX = [f"{part}-{kind}" for part in ("train", "t10k") for kind in ("images-idx3-ubyte", "labels-idx1-ubyte")]


def read_digits() -> Data:
    """scikit-learn's copy of the UCI digits, with every fifth image of each class kept for testing."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    whole = Split.whole(
        ArrayImages((digits.images[:, None] * 255 / 16).round().astype(np.uint8)), digits.target
    )
    held = np.zeros(len(whole), bool)
    for digit in range(10):
        held[np.flatnonzero(whole.labels == digit)[4::5]] = True
    return Data(_DIGITS, {"train": whole.subset(~held), "test": whole.subset(held)})


def _bounded(file: IO[bytes] | gzip.GzipFile, size: int) -> bytes:
    if size > MAX_ARCHIVE_BYTES:
        raise ValueError("it unpacks to more than the limit of 16 GiB")
    return file.read(size)


def _idx_array(path: Path) -> np.ndarray:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        magic = file.read(4)
        if magic[:3] != b"\0\0\x08":
            raise ValueError(f"{path.name} is no idx file of bytes")
        shape = np.frombuffer(file.read(4 * magic[3]), ">u4").tolist()
        return np.frombuffer(_bounded(file, int(np.prod(shape, dtype=object))), np.uint8).reshape(shape)


def _read_idx(classes: list[str], paths: list[Path]) -> Data:
    x_train, y_train, x_test, y_test = map(_idx_array, paths)
    return _data(classes, (x_train[:, None], y_train), (x_test[:, None], y_test))


def _read_svhn(paths: list[Path]) -> Data:
    from scipy.io import loadmat

    # SVHN writes the digit 0 as label 10.
    return _data(
        _DIGITS, *((mat["X"].transpose(3, 2, 0, 1), mat["y"].ravel() % 10) for mat in map(loadmat, paths))
    )


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        allowed = {("numpy._core.multiarray", "_reconstruct"), ("numpy._core.numeric", "_frombuffer")}
        if (module, name) not in allowed | {("numpy", "ndarray"), ("numpy", "dtype"), ("_codecs", "encode")}:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which no CIFAR batch does")
        return super().find_class(module, name)


def _read_cifar(members: list[str], labels: str, names: str, paths: list[Path]) -> Data:
    """`members` are the training batches, then the test batch, then the file of class names."""

    def unpickled(file: IO[bytes]) -> dict[str, Any]:
        with file:
            batch = _ArraysOnly(file, encoding="latin1").load()
        return {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}

    if len(paths) > 1:
        batches = {path.name: unpickled(path.open("rb")) for path in paths}
    else:
        batches, unpacked = {}, 0
        with tarfile.open(paths[0]) as archive:
            for member in archive:
                if (unpacked := unpacked + member.size) > MAX_ARCHIVE_BYTES:
                    raise ValueError("it unpacks to more than the limit of 16 GiB")
                if Path(member.name).name in members and (file := archive.extractfile(member)):
                    batches[Path(member.name).name] = unpickled(file)

    def joined(parts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        images = np.concatenate([batches[part]["data"] for part in parts]).reshape(-1, 3, 32, 32)
        return images, np.concatenate([batches[part][labels] for part in parts])

    classes = [name.decode() if isinstance(name, bytes) else name for name in batches[members[-1]][names]]
    return _data(classes, joined(members[:-2]), joined(members[-2:-1]))


def _data(classes: list[str], *pairs: tuple[np.ndarray, np.ndarray]) -> Data:
    if any(len(x) != len(y) or y.min() < 0 or y.max() >= len(classes) for x, y in pairs):
        raise ValueError("its labels do not match its images")
    train, test = (Split.whole(ArrayImages(x), y) for x, y in pairs)
    return Data(classes, {"train": train, "test": test})


@dataclass(frozen=True)
class Published:
    torchvision: str  # The class that downloads it.
    folders: tuple[str, ...]  # Where people and their tools keep the files.
    layouts: tuple[list[str], ...]  # The sets of files that it may come as, the official one first.
    read: Callable[[list[Path]], Data]

    def files_in(self, root: Path, bare: bool = True) -> list[Path] | None:
        for folder in [*self.folders, *([""] if bare else [])]:
            for names in self.layouts:
                if all((root / folder / name).is_file() for name in names):
                    return [root / folder / name for name in names]
        return None


def _cifar(number: int, folder: str, members: list[str], labels: str, names: str) -> Published:
    folders = (folder, f"cifar{number}", f"cifar{number}/{folder}")
    layouts = ([f"cifar-{number}-python.tar.gz"], members)
    return Published(f"CIFAR{number}", folders, layouts, partial(_read_cifar, members, labels, names))


def _idx(torchvision: str, name: str, classes: list[str]) -> Published:
    layouts = ([f"{each}.gz" for each in _IDX], _IDX, [each.replace("-idx", ".idx") for each in _IDX])
    return Published(
        torchvision, (f"{torchvision}/raw", torchvision, name), layouts, partial(_read_idx, classes)
    )


_CIFAR10 = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch", "batches.meta"]
PUBLISHED = {
    "cifar10": _cifar(10, "cifar-10-batches-py", _CIFAR10, "labels", "label_names"),
    "cifar100": _cifar(100, "cifar-100-python", ["train", "test", "meta"], "fine_labels", "fine_label_names"),
    "svhn": Published("SVHN", ("svhn", "SVHN"), (["train_32x32.mat", "test_32x32.mat"],), _read_svhn),
    "mnist": _idx("MNIST", "mnist", _DIGITS),
    "fashion-mnist": _idx("FashionMNIST", "fashion-mnist", _CLOTHES),
}
_OTHER_HOMES = (Path("data"), Path("~/data"), Path("/usr/share/datasets"))


def read_published(name: str, home: Path) -> Data:
    """From `home`, or from where users tend to have it; downloaded into `home` if it is nowhere."""
    published = PUBLISHED[name]
    # Outside `home`, loose files could be another data set's: MNIST and Fashion-MNIST name theirs alike.
    elsewhere = (published.files_in(each.expanduser(), bare="mnist" not in name) for each in _OTHER_HOMES)
    paths = published.files_in(home) or next(filter(None, elsewhere), None) or _download(name, home)
    return _read(published, paths)


def read_official_files(folder: Path) -> Data | None:
    """The data set whose official files are in `folder`, if any is."""
    for name in sorted(
        PUBLISHED, key=lambda name: not ("fashion" in name and "fashion" in str(folder).lower())
    ):
        if paths := PUBLISHED[name].files_in(folder):
            return _read(PUBLISHED[name], paths)
    return None


def _read(published: Published, paths: list[Path]) -> Data:
    try:
        return published.read(paths)
    except Exception as error:  # Each decoder has its own family of errors.
        raise InputError(
            f"The {published.torchvision} files in {paths[0].parent} cannot be read ({first_line(error)}). "
            "Delete them to download them again."
        ) from error


def _download(name: str, home: Path) -> list[Path]:
    """Into a staging folder, so that an interrupted download is never taken for the data set."""
    from torchvision import datasets

    published, staging = PUBLISHED[name], home / f".{name}.download"
    try:
        home.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(home / f".{name}.lock"):
            if not published.files_in(home):
                say(f"Downloading {name} to {home}")
                for options in [{"split": "train"}, {"split": "test"}] if name == "svhn" else [{}]:
                    getattr(datasets, published.torchvision)(staging, download=True, **options)
                (home / name).mkdir(exist_ok=True)
                for path in published.files_in(staging) or []:
                    path.replace(home / name / path.name)
                shutil.rmtree(staging, ignore_errors=True)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"{name} is not in {home}, and could not be downloaded ({first_line(error)}). "
            "If you are offline, "
            f"put {', '.join(published.layouts[0])} "
            "there, or point --data-dir at them."
        ) from error
    paths = published.files_in(home)
    assert paths
    return paths
