"""Writing files so that none is under its final name before it is complete."""

import os
from contextlib import suppress
from pathlib import Path

from infoprune.errors import RunError

PARTIAL = ".partial"


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)  # In a folder from someone else, it may be a link.
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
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
