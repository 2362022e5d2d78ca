"""The command line. Each command is a module with a `main(arguments)`, imported only when it is called.

So `--help` and `inspect` answer at once, without torch.
"""

import os
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any

from infoprune.errors import InputError, NoisyTiming, RunError, explaining_memory

from ..config.urls import without_secrets
from ..console import is_first_worker, say
from ..workers.process import keep_freed_memory
from ..workers.signals import LAUNCHER_PID, Interrupted, exit_with_parent
from .parser import parse


def _show_warning(seen: set[type], message: Warning | str, kind: type, *_where: Any, **_more: Any) -> None:
    """A search times many models, and one word about noise will do for all."""
    if kind is not NoisyTiming or kind not in seen:
        say(f"warning: {message}")
    seen.add(kind)


def main(words: Sequence[str] | None = None) -> int:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        exit_with_parent(int(os.environ.get(LAUNCHER_PID, 0)))
    keep_freed_memory()
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), explaining_memory():
            warnings.showwarning = partial(_show_warning, set())
            if (arguments := parse(list(sys.argv[1:] if words is None else words))) is None:
                return 0
            module = "run" if arguments.command == "resume" else arguments.command
            return import_module(f".{module}", __name__).main(arguments) or 0
    except BrokenPipeError:  # As under `infoprune inspect DIR | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (InputError, RunError, OSError) as error:
        if not getattr(error, "already_shown", False):
            print(without_secrets(f"error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, (InputError, FileNotFoundError, PermissionError)) else 1
    except KeyboardInterrupt as stop:
        command = stop.command if isinstance(stop, Interrupted) else None
        if is_first_worker():
            saved = f"The work so far is saved. Continue with: {command}"
            print(f"\nInterrupted. {saved if command else 'The same command continues.'}", file=sys.stderr)
        return 128 + (stop.number if isinstance(stop, Interrupted) else 2)
