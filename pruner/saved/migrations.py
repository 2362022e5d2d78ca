"""Bringing the `run.json` of an older format up to date. That happens in memory, on every read."""

from collections.abc import Callable
from typing import Any

FORMAT_VERSION = 2


def _from_1(run: dict[str, Any]) -> dict[str, Any]:
    return run | {"first_format": 1, "architecture": run["architecture"] | {"first_format": 1}}


MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {1: _from_1}  # Each to the next format.


def migrated(run: dict[str, Any]) -> dict[str, Any]:
    for version in range(run["format_version"], FORMAT_VERSION):
        run = MIGRATIONS[version](run)
    return run
