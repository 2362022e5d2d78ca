"""Errors that a user can act on, and helpers that word them."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

_NO_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|bad_alloc|Memory ran out")


class InputError(ValueError):
    """Something the user gave is unusable. The message names the cause and the cure."""


class NoisyTiming(UserWarning):
    """Other work has disturbed a timing."""


class RunError(RuntimeError):
    """Sound input, but the work cannot go on. The message says what to do."""


class OutOfMemoryError(RunError):
    """Names the settings that would need less."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no known word is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def some(items: Iterable[object], most: int = 3) -> str:
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def counted(number: float, noun: str) -> str:
    return f"{number:g} {noun}{'' if number == 1 else 's'}"


def first_line(error: BaseException) -> str:
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error))  # Colour codes.
    return f"{type(error).__name__}: {(text.strip().splitlines() or [''])[0]}"[:300]


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, what it was raised from, and so on."""
    while error is not None:
        yield error
        error = error.__cause__


def raise_if_out_of_memory(error: BaseException) -> None:
    """For code that catches whatever a model or decoder raises: running out is not the input's fault."""
    for cause in causes(error):
        if isinstance(cause, MemoryError) or (
            isinstance(cause, RuntimeError) and _NO_MEMORY.search(str(cause))
        ):
            raise OutOfMemoryError(
                "Memory ran out. Lower --image-size, --round-size or --nproc, split each step with "
                "--accumulate, or give large data as a folder of images, which is streamed."
            ) from cause


@contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_if_out_of_memory(error)
        raise


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """Say what was running when the user's own code raised. Its traceback stays, as the cause."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        raise InputError(f"{what} failed ({first_line(error)}). Its traceback is above.") from error


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f'This needs the package {module}. In your infoprune clone, run: pip install ".[{extra}]"'
        ) from error
