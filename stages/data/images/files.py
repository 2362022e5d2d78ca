"""Image files: decoded as a person sees them, once if they fit in the cache, else as needed."""

import hashlib
import os
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from infoprune.errors import InputError, some
from infoprune.runs.records import Preprocessing

from ...console import progress
from ...workers.process import usable_cores
from ...workers.seeds import Key
from ..packed import unpacking
from ..splits import Images, Reader, digests_of
from .arrays import channels_first
from .cache import cached
from .preprocessing import fitted
from .scale import on_scale

MAX_PIXELS = 250_000_000
_LARGE_PIXELS = 32_000_000  # Such an image is shrunk as it is decoded, even before a hub's own resize.
CACHED_BYTES = 2 * 2**30  # Decoded splits up to this size are kept; larger ones stream.
_HASHED_BYTES = 2**30  # Past this, a fingerprint reads every file's size and a spread of contents.
_FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000"]


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    Image.init()
    with (
        unpacking(path, "image"),
        Image.open(path, formats=[n for n in _FORMATS if n in Image.OPEN]) as image,
    ):
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"{image.width}×{image.height} is over the limit of 250 megapixels")
        yield image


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
    """Give [1 or 3, height, width], upright, with transparency on white: uint8, or deep values as floats."""
    pixels = np.array(_plain(ImageOps.exif_transpose(image)))
    return torch.from_numpy(pixels.reshape(*pixels.shape[:2], -1)).permute(2, 0, 1)


def _plain(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":
        return Image.fromarray(np.asarray(image, dtype=np.float32))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _has_deep_colour(image: Any) -> bool:
    """Whether Pillow would keep only the upper 8 bits of each channel."""
    in_16_bits = max(image.tag_v2.get(258, [8])) > 8 if image.format == "TIFF" else ";16" in str(image.tile)
    return image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA") and in_16_bits


def _deep_colour(image: Image.Image, path: Path, white: float | None) -> Tensor:
    import imagecodecs

    decode = imagecodecs.png_decode if image.format == "PNG" else imagecodecs.tiff_decode
    planes = [Image.fromarray(each) for each in channels_first(decode(path.read_bytes())[None])[0]]
    for plane in planes:
        plane.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    pixels = torch.cat([pixels_of(each) for each in planes])
    if image.mode == "RGB":
        return pixels[:3]
    return torch.lerp(torch.tensor(float(white or pixels[:-1].max())), pixels[:-1], pixels[-1] / 65535)


def _decode(path: Path, preprocessing: Preprocessing) -> Tensor:
    with _opened(path) as image:
        side = 3 * max(preprocessing.size)
        if not preprocessing.resize or image.width * image.height > _LARGE_PIXELS:
            image.draft(None, (side, side))  # A large JPEG decodes far faster at a fraction of its size.
        if _has_deep_colour(image):
            pixels = _deep_colour(image, path, preprocessing.white)
        elif image.width * image.height > _LARGE_PIXELS:
            pixels = _reduced(image, max(1, min(image.size) // side))
        else:
            pixels = pixels_of(image)
    try:
        return fitted(on_scale(pixels, preprocessing.white)[None], preprocessing)[0]
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _reduced(image: Image.Image, factor: int) -> Tensor:
    """Band by band, so that only the decoded file itself is ever held at full size."""
    exif, bands = image.getexif(), []
    for top in range(0, image.height, 16 * factor):
        band = image.crop((0, top, image.width, min(image.height, top + 16 * factor)))
        bands.append(np.asarray(_plain(band).reduce(factor)))
    small = Image.fromarray(np.concatenate(bands))
    small.info["exif"] = exif.tobytes()
    return pixels_of(small)


def read_files(paths: list[Path], preprocessing: Preprocessing, rows: np.ndarray, _key: Key) -> Tensor:
    with _own_pixel_limit():
        return torch.stack([_decode(paths[row], preprocessing) for row in rows])


class FileImages(Images):
    def __init__(self, paths: list[Path], white: float | None = None) -> None:
        self.paths, self.white = paths, white
        self._spread = paths[:: max(1, len(paths) // 64)]

    def __len__(self) -> int:
        return len(self.paths)

    def shape(self) -> tuple[int, int, int] | None:
        sizes = set()
        with _own_pixel_limit():
            for path in self._spread:
                with _opened(path) as image:
                    sizes.add((3, image.height, image.width))
        return sizes.pop() if len(sizes) == 1 else None

    def deep_values(self) -> list[np.ndarray]:
        ends = []
        for path in self._spread:
            with suppress(InputError), _own_pixel_limit(), _opened(path) as image:  # `open` names all faults.
                if (is_colour := _has_deep_colour(image)) or image.mode[0] in "IF":
                    values = _deep_colour(image, path, None).int().numpy() if is_colour else np.asarray(image)
                    ends.append(np.array([values.min(), values.max()]))
        return ends

    def scaled(self, white: float) -> "FileImages":
        return FileImages(self.paths, white)

    def describe(self, row: int) -> str:
        return "/".join(self.paths[row].parts[-2:])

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
        preprocessing = replace(preprocessing, white=self.white)
        key = f"{self._digest} {preprocessing}"
        if self._stats[:, 0].sum() >= _HASHED_BYTES:
            key += hashlib.sha256(self._stats.tobytes()).hexdigest()
        if len(self.paths) * np.prod(preprocessing.shape) * (4 if self.white else 1) > CACHED_BYTES:
            digests = cached(cache, f"digests {key}", lambda: self._decode_all(preprocessing, keep=False))
            return Reader(
                partial(read_files, self.paths, preprocessing), True, lambda rows: digests[rows].tolist()
            )
        pixels = torch.from_numpy(cached(cache, key, lambda: self._decode_all(preprocessing, keep=True)))
        return Reader.resident(pixels, device)

    def _decode_all(self, preprocessing: Preprocessing, keep: bool) -> np.ndarray:
        """The pixels, or if they are not to be kept, a digest of each image."""
        shape, dtype = (preprocessing.shape, "float32" if self.white else "uint8") if keep else ((), "int64")
        pixels = np.empty((len(self.paths), *shape), dtype)
        problems: list[str] = []

        def decode(rows: range) -> int:
            for row in rows:
                try:
                    image = _decode(self.paths[row], preprocessing)
                    pixels[row] = image.numpy() if keep else digests_of(image[None])[0]
                except InputError as error:
                    problems.append(str(error).rstrip("."))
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
