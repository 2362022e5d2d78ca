"""Errors that a user can act on, and helpers that word them."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


class InputError(ValueError):
    """Something the user gave is unusable. The message names the cause and the cure."""


class RunError(RuntimeError):
    """Sound input, but the work cannot go on. The message says what to do."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no known word is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def some(items: Iterable[object], most: int = 3) -> str:
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}"[:300]


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f'This needs the package {module}. In your infoprune clone, run: pip install ".[{extra}]"'
        ) from error
