"""Guards for files that a library unpacks."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from infoprune.errors import InputError, first_line, raise_if_out_of_memory

MAX_ARCHIVE_BYTES = 16 * 2**30  # Unpacked: an archive of images has to fit in memory.


def check_size(path: Path, limit: int, size: int) -> None:
    if size > limit:
        raise InputError(f"{path} unpacks to over the limit of {limit >> 20:,} MiB. Give a part of it.")


def check_zip_size(path: Path, limit: int) -> None:
    with zipfile.ZipFile(path) as archive:
        check_size(path, limit, sum(each.file_size for each in archive.infolist()))


@contextmanager
def unpacking(path: Path, kind: str, cure: str = "") -> Iterator[None]:
    """Turn whatever a decoder raises into a refusal that names the file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        raise InputError(f"{path} is no readable {kind} file ({first_line(error)}){cure}") from error
