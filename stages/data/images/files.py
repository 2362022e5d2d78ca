"""Image files: decoded as a person sees them, once if they fit in the cache, else as needed."""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path

import filelock
import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from infoprune.errors import InputError, RunError, first_line, some
from infoprune.saved.records import Preprocessing

from ...console import progress
from ...store.atomic import array_bytes, write_atomically
from ...workers.process import usable_cores
from ...workers.seeds import Key
from ..splits import Images, Reader
from .preprocessing import fitted

MAX_PIXELS = 250_000_000
CACHED_BYTES = 2 * 2**30  # Decoded splits up to this size are kept; larger ones stream.
_CACHE_FOLDER_BYTES = 8 * 2**30
_HASHED_BYTES = 2**30  # Past this, a fingerprint reads every file's size and a spread of contents.
_FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000"]


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    Image.init()
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.width}×{image.height} is over the limit of 250 megapixels")
            yield image
    except Exception as error:
        raise InputError(f"{path} cannot be read as an image ({first_line(error)})") from error


@contextmanager
def _own_pixel_limit() -> Iterator[None]:
    """Pillow's limit is below what phone cameras make; `_opened` applies ours."""
    before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = before


def pixels_of(image: Image.Image) -> Tensor:
    """uint8 [1 or 3, height, width], upright, with transparency shown on white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image, dtype=np.float32)
        top = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray((values * (255 / top)).round().clip(0, 255).astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    pixels = np.array(image if image.mode in ("L", "RGB") else image.convert("RGB"))
    return torch.from_numpy(pixels.reshape(*pixels.shape[:2], -1)).permute(2, 0, 1)


def _decode(path: Path, preprocessing: Preprocessing) -> Tensor:
    with _opened(path) as image:
        side = 3 * max(preprocessing.size)
        image.draft(None, (side, side))  # A large JPEG decodes far faster at a fraction of its size.
        pixels = pixels_of(image)
    return fitted(pixels[None], preprocessing)[0]


def _read_files(paths: list[Path], preprocessing: Preprocessing, rows: np.ndarray, _key: Key) -> Tensor:
    with _own_pixel_limit():
        return torch.stack([_decode(paths[row], preprocessing) for row in rows])


class FileImages(Images):
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def shape(self) -> tuple[int, int, int] | None:
        sizes = set()
        with _own_pixel_limit():
            for path in self.paths[:: max(1, len(self.paths) // 64)]:
                with _opened(path) as image:
                    sizes.add((3, image.height, image.width))
        return sizes.pop() if len(sizes) == 1 else None

    def fingerprint(self) -> str:
        return self._digest

    @cached_property
    def _stats(self) -> np.ndarray:
        return np.array([(stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, self.paths)], dtype="<i8")

    @cached_property
    def _digest(self) -> str:
        sizes = self._stats[:, 0]
        digest = hashlib.sha256(sizes.tobytes())
        for path in self.paths[:: 1 + int(sizes.sum()) // _HASHED_BYTES]:
            digest.update(path.read_bytes())
        return digest.hexdigest()

    def open(self, preprocessing: Preprocessing, cache: Path, device: torch.device) -> Reader:
        if len(self.paths) * np.prod(preprocessing.shape) > CACHED_BYTES:
            # Nothing is kept but the fact that every file could be read.
            _cached(cache, f"readable {self._digest}", lambda: self._decode_all(preprocessing, keep=False))
            return Reader(partial(_read_files, self.paths, preprocessing), streams=True)
        key = f"{self._digest} {preprocessing.shape} {preprocessing.crop} {preprocessing.interpolation}"
        if self._stats[:, 0].sum() >= _HASHED_BYTES:
            key += hashlib.sha256(self._stats.tobytes()).hexdigest()
        pixels = torch.from_numpy(_cached(cache, key, lambda: self._decode_all(preprocessing, keep=True)))
        return Reader.resident(pixels, device)

    def _decode_all(self, preprocessing: Preprocessing, keep: bool) -> np.ndarray:
        pixels = np.empty((len(self.paths) if keep else 0, *preprocessing.shape), np.uint8)
        problems: list[str] = []

        def decode(rows: range) -> int:
            for row in rows:
                try:
                    image = _decode(self.paths[row], preprocessing)
                    if keep:
                        pixels[row] = image.numpy()
                except InputError as error:
                    problems.append(str(error))
            return len(rows)

        rows = range(len(self.paths))
        # Threads pay only where decoding, which frees the interpreter, outweighs the Python around it.
        pool = ThreadPoolExecutor(min(16, usable_cores()) if self._stats[:, 0].mean() > 2**14 else 1)
        with _own_pixel_limit(), progress("Reading images", len(rows), "image") as bar, ExitStack() as stack:
            stack.callback(pool.shutdown, cancel_futures=True)
            for done in pool.map(decode, (rows[start : start + 64] for start in rows[::64])):
                bar.update(done)
        if problems:
            raise InputError(f"{some(sorted(problems), 5)}. Replace, convert or remove such files.")
        return pixels


def _cached(cache: Path, key: str, make: Callable[[], np.ndarray]) -> np.ndarray:
    """One process per machine makes the array; the others wait, then map the same memory."""
    folder, name = cache / "decoded", hashlib.sha256(key.encode()).hexdigest()[:32]
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(folder / f"{name}.lock"))
        except OSError:
            return make()  # A read-only cache only costs time.
        for path in folder.glob(f"{name}-*.npy"):
            with suppress(ValueError, OSError, EOFError):
                if path.stem.endswith(_content_tag(array := np.load(path, mmap_mode="c"))):
                    return array
        array = make()
        with suppress(RunError, OSError):
            for leftover in folder.glob(f".{name}-*"):
                leftover.unlink()
            _make_room(folder, array.nbytes)
            write_atomically(folder / f"{name}-{_content_tag(array)}.npy", array_bytes(array))
        return array


def _content_tag(array: np.ndarray) -> str:
    return hashlib.sha256(array.reshape(-1).data).hexdigest()[:16]


def _make_room(folder: Path, needed: int) -> None:
    for path in sorted(folder.glob("*.npy"), key=lambda path: -path.stat().st_mtime):
        needed += path.stat().st_size
        if needed > _CACHE_FOLDER_BYTES:
            path.unlink()
