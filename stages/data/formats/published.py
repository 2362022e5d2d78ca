"""Public data sets. torchvision downloads and reads them; this finds the copies that users have."""

import gzip
import pickle
import shutil
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from infoprune.errors import InputError, first_line

from ...console import say
from ..images.arrays import ArrayImages, channels_first
from ..packed import MAX_ARCHIVE_BYTES, check_size, unpacking
from ..splits import Data, Split
from . import Source

_DIGITS = [str(digit) for digit in range(10)]
_IDX = [f"{part}-{kind}" for part in ("train", "t10k") for kind in ("images-idx3-ubyte", "labels-idx1-ubyte")]
_IDX_LAYOUTS = [f"{each}.gz" for each in _IDX], _IDX, [each.replace("-idx", ".idx") for each in _IDX]
_CIFAR10 = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch", "batches.meta"]
_OTHER_HOMES = (Path("data"), Path("~/data"), Path("/usr/share/datasets"))


@dataclass(frozen=True)
class _Published:
    name: str
    reader: str  # torchvision's class.
    folder: str  # Where that looks for the unpacked files.
    layouts: tuple[list[str], ...]  # The sets of files that it may come as, the official one first.

    def files_in(self, root: Path, bare: bool = True) -> list[Path] | None:
        folders = [self.folder, self.reader, self.name, f"{self.name}/{self.folder}", *([""] if bare else [])]
        sets = ([root / each / name for name in names] for each in folders for names in self.layouts)
        return next((paths for paths in sets if all(map(Path.is_file, paths))), None)


PUBLISHED = {
    each.name: each
    for each in (
        _Published("cifar10", "CIFAR10", "cifar-10-batches-py", (["cifar-10-python.tar.gz"], _CIFAR10)),
        _Published(
            "cifar100",
            "CIFAR100",
            "cifar-100-python",
            (["cifar-100-python.tar.gz"], ["train", "test", "meta"]),
        ),
        _Published("svhn", "SVHN", "", (["train_32x32.mat", "test_32x32.mat"],)),
        _Published("mnist", "MNIST", "MNIST/raw", _IDX_LAYOUTS),
        _Published("fashion-mnist", "FashionMNIST", "FashionMNIST/raw", _IDX_LAYOUTS),
    )
}


def read(source: Source) -> Data | None:
    # MNIST and Fashion-MNIST name their files alike, so only the path tells them apart.
    names = ["fashion-mnist", *PUBLISHED] if "fashion" in str(source.path).lower() else PUBLISHED
    for published in () if (source.path / "train").is_dir() else map(PUBLISHED.__getitem__, names):
        if paths := published.files_in(source.path):
            return _read(published, paths)
    return None


def read_named(name: str, home: Path) -> Data:
    """From `home`, or from where users tend to have it; downloaded into `home` if it is nowhere."""
    if name == "digits":
        return _read_digits()
    published = PUBLISHED[name]
    elsewhere = (published.files_in(each.expanduser(), bare="mnist" not in name) for each in _OTHER_HOMES)
    paths = published.files_in(home) or next(filter(None, elsewhere), None) or _download(published, home)
    return _read(published, paths)


def _read_digits() -> Data:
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


def _datasets(published: _Published, root: Path, download: bool = False) -> list[Any]:
    """The training and the test set."""
    from torchvision import datasets

    kind = getattr(datasets, published.reader)
    if published.name == "svhn":
        kind = kind if download else type("SVHN", (kind,), {"_check_integrity": lambda _: True})
        return [kind(root, split, download=download) for split in ("train", "test")]
    if "cifar" in published.name and not download:
        # People keep their own images in this form too, so the check of contents replaces checksums.
        for path in (root / published.folder / name for name in published.layouts[1]):
            with path.open("rb") as file:
                _ArraysOnly(file, encoding="latin1").load()
        kind = type("CIFAR", (kind,), {"_check_integrity": lambda _: True, "meta": kind.meta | {"md5": None}})
    return [kind(root, train, download=download) for train in (True, False)]


class _ArraysOnly(pickle.Unpickler):
    """torchvision unpickles without restriction."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        allowed = {("numpy._core.multiarray", "_reconstruct"), ("numpy._core.numeric", "_frombuffer")}
        if (module, name) not in allowed | {("numpy", "ndarray"), ("numpy", "dtype"), ("_codecs", "encode")}:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which no CIFAR batch does")
        return super().find_class(module, name)


def _unpack(published: _Published, paths: list[Path], root: Path) -> None:
    """Lay the files out for torchvision, whose own unpacking has no limit and may write anywhere."""
    if len(paths) == 1:
        with tarfile.open(paths[0]) as archive:
            check_size(paths[0], MAX_ARCHIVE_BYTES, sum(each.size for each in archive))
        shutil.unpack_archive(paths[0], root, filter="data")
        return
    (root / published.folder).mkdir(parents=True, exist_ok=True)
    for path in paths:
        target = root / published.folder / path.name.removesuffix(".gz").replace(".idx", "-idx")
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file, target.open("wb") as copy:
            while copy.write(file.read(2**24)):
                check_size(path, MAX_ARCHIVE_BYTES, copy.tell())


def _read(published: _Published, paths: list[Path]) -> Data:
    cure = ". Delete the data set's files to download them again."
    # The user's copy may be read-only.
    with unpacking(paths[0], published.reader, cure), tempfile.TemporaryDirectory() as root:
        _unpack(published, paths, Path(root))
        train, test = _datasets(published, Path(root))
        classes = _DIGITS if published.name in ("mnist", "svhn") else list(train.classes)
        return Data(classes, {"train": _split(train, len(classes)), "test": _split(test, len(classes))})


def _split(dataset: Any, classes: int) -> Split:
    images = channels_first(np.asarray(dataset.data))
    labels = np.asarray(dataset.labels if hasattr(dataset, "labels") else dataset.targets)
    if labels.min() < 0 or labels.max() >= classes:
        raise ValueError("its labels do not match its images")
    return Split.whole(ArrayImages(images), labels)


def _download(published: _Published, home: Path) -> list[Path]:
    """Into a staging folder, so that an interrupted download is never taken for the data set."""
    name, staging = published.name, home / f".{published.name}.download"
    try:
        home.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(home / f".{name}.lock"):
            if not published.files_in(home):
                say(f"Downloading {name} to {home}")
                _datasets(published, staging, download=True)
                (home / name).mkdir(exist_ok=True)
                for path in published.files_in(staging) or []:
                    path.replace(home / name / path.name)
                shutil.rmtree(staging, ignore_errors=True)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"{name} is not in {home}, and could not be downloaded ({first_line(error)}). "
            f"If you are offline, put {', '.join(published.layouts[0])} there, or point --data-dir at them."
        ) from error
    paths = published.files_in(home)
    assert paths
    return paths
