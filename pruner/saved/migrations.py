"""Bringing the `run.json` of an older format up to date. That happens in memory, on every read."""

from collections.abc import Callable
from typing import Any

FORMAT_VERSION = 1
MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {}  # From that format to the next.


def migrated(run: dict[str, Any]) -> dict[str, Any]:
    for version in range(run["format_version"], FORMAT_VERSION):
        run = MIGRATIONS[version](run)
    return run
