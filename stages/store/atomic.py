"""Writing files so that none is under its final name before it is complete."""

import hashlib
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from infoprune.errors import RunError

PARTIAL = ".partial"

# What may be large comes as a file to copy, or as a function that writes it.
Content = bytes | os.PathLike[str] | Callable[[Any], object]


class _Hashing:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self.digest, self.flush = file, hashlib.sha256(), file.flush
        self.error: OSError | None = None

    def write(self, content: Any) -> int:
        self.digest.update(content)
        try:
            return self.file.write(content)
        except OSError as error:
            self.error = error
            raise

    def fill(self, content: Content) -> None:
        if isinstance(content, bytes):
            self.write(content)
        elif isinstance(content, os.PathLike):
            with Path(content).open("rb") as source:
                shutil.copyfileobj(source, self)
        else:
            try:
                content(self)
            except RuntimeError as error:  # torch.save hides a full disk behind an error of its own.
                raise self.error or error from None


def write_atomically(path: Path, content: Content, named: Callable[[str], Path] | None = None) -> str:
    """Returns the checksum. `named` makes the final path from that."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)  # In a folder from someone else, it may be a link.
        with partial.open("wb") as file:
            (hashing := _Hashing(file)).fill(content)
            file.flush()
            os.fsync(file.fileno())
        digest = hashing.digest.hexdigest()
        partial.replace(named(digest) if named else path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise RunError(
            f"Could not write {path}: {error.strerror}. Nothing saved earlier is lost; "
            "make room or fix the permissions, and run the same command again."
        ) from error
    with suppress(OSError):  # Makes the rename last; not every file system can sync a folder.
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    return digest
