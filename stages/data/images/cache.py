"""Decoded images, kept on disk between runs."""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import filelock
import numpy as np

from infoprune.errors import RunError

from ...store.atomic import write_atomically
from ...store.encoding import array_bytes

_CACHE_FOLDER_BYTES = 8 * 2**30


def cached(cache: Path, key: str, make: Callable[[], np.ndarray]) -> np.ndarray:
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
