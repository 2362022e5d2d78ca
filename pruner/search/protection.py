"""The patterns of `--keep`."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def is_protected(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern covers a unit or layer. A block's or group's name covers all that is in it."""
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)
