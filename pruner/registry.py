"""Implementations by name: our own, and those that installed packages add through entry points."""

import pkgutil
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.metadata import entry_points
from typing import TypeVar

from .errors import InputError

T = TypeVar("T")
_entry_points = cache(entry_points)


class Registry(Mapping[str, T]):
    """Maps a name to `module:attribute`, which is imported on use, so that listing needs no torch.

    `built_in` counts from `package`. Entry points of the group `infoprune.KIND` come before those.
    """

    def __init__(self, kind: str, package: str, built_in: dict[str, str]) -> None:
        self.kind, self.built_in = kind, {name: f"{package}.{path}" for name, path in built_in.items()}

    @property
    def paths(self) -> dict[str, str]:
        installed = _entry_points().select(group=f"infoprune.{self.kind}")
        return {each.name: each.value for each in installed} | self.built_in

    def __getitem__(self, name: str) -> T:
        if not (path := self.built_in.get(name) or self.paths.get(name)):
            raise InputError(
                f"{name!r} is not among the installed {self.kind}. Install the package that has it."
            )
        return pkgutil.resolve_name(path)

    def __contains__(self, name: object) -> bool:
        return name in self.paths

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)
