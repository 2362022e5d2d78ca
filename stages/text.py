"""Text files as people save them."""

import codecs
from pathlib import Path

from infoprune.errors import InputError


def read_text(path: Path, limit: int) -> str:
    """UTF-8, or the UTF-16 that Windows' tools write. `limit` is in bytes."""
    path = path.expanduser()
    if not path.is_file():
        raise InputError(f"The file {path} does not exist.")
    if path.stat().st_size > limit:
        raise InputError(f"{path} is over the limit of {limit >> 20} MiB for such a file.")
    with path.open("rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    try:
        return path.read_text("utf-16" if wide else "utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
