"""Whether threads had to queue for cores. That slows each model by its own factor, and steadily."""

from contextlib import suppress
from pathlib import Path

import numpy as np

_WORKING_SHARE = 0.1  # Of the time that all threads ran, for one to count.
_MOST_QUEUED = 0.1  # Beside the time that they ran.

ThreadTimes = dict[str, np.ndarray]


def thread_times() -> ThreadTimes:
    """How long each of this process's threads has run, and queued. Only Linux tells."""
    times = {}
    for path in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # The thread has ended.
            times[path.name] = np.array((path / "schedstat").read_text().split()[:2], dtype=float)
    return times


def queued_seconds() -> float:
    """How long this thread has waited for a core."""
    with suppress(OSError):
        return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    return 0.0


def was_crowded(before: ThreadTimes, after: ThreadTimes) -> bool:
    """A lone thread never is: its waits are simply taken off its passes."""
    ran, queued = np.reshape([each - before.get(name, 0) for name, each in after.items()], (-1, 2)).T
    working = ran > _WORKING_SHARE * ran.sum()
    return bool(working.sum() > 1 and queued[working].sum() > _MOST_QUEUED * ran[working].sum())
