"""Implementations by name."""

import pkgutil
from collections.abc import Iterator, Mapping
from typing import TypeVar

T = TypeVar("T")


class Table(Mapping[str, T]):
    """Maps a name to `module:attribute` in `package`. It imports on use, so listing needs no torch."""

    def __init__(self, package: str, entries: dict[str, str]) -> None:
        self.package, self.entries = package, entries

    def __getitem__(self, name: str) -> T:
        return pkgutil.resolve_name(f"{self.package}.{self.entries[name]}")

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)
