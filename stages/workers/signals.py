"""Stopping on request, and when the launcher dies."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

LAUNCHER_PID = "INFOPRUNE_LAUNCHER_PID"
_watched_parent: int | None = None


class Interrupted(KeyboardInterrupt):
    """All workers have agreed to stop, and their work is saved."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number
        self.command: str | None = None  # The one that continues the run.


@dataclass
class StopRequest:
    number: int = 0  # The signal's, once one has come.


@contextmanager
def handlers_restored(*numbers: int) -> Iterator[bool]:
    """Yields whether handlers can be set at all, which only the main thread may do."""
    before = {number: signal.getsignal(number) for number in numbers}
    allowed = threading.current_thread() is threading.main_thread()
    try:
        yield allowed
    finally:
        for number, handler in before.items() if allowed else ():
            signal.signal(number, handler or signal.SIG_DFL)


@contextmanager
def deferring_signals(request: StopRequest) -> Iterator[None]:
    """Note Ctrl-C and SIGTERM, for the work to act on at its next safe point."""

    def note(number: int, _frame: FrameType | None) -> None:
        if request.number == number == signal.SIGINT and "RANK" not in os.environ:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait.
        request.number = number

    with handlers_restored(signal.SIGINT, signal.SIGTERM) as allowed:
        for number in (signal.SIGINT, signal.SIGTERM) if allowed else ():
            signal.signal(number, note)
        yield


def exit_with_parent(parent: int | None = None) -> None:
    """A SIGKILLed launcher cannot end its workers, and they would hold the folder's lock."""
    global _watched_parent
    _watched_parent = parent or os.getppid()

    def watch() -> None:
        starter = multiprocessing.parent_process()  # A fork server stands in between, and outlives it.
        while not starter or starter.is_alive():
            exit_if_orphaned()
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def exit_if_orphaned() -> None:
    """Act at once on what `exit_with_parent` would notice at its next look."""
    if _watched_parent not in (None, os.getppid()):
        os._exit(1)
