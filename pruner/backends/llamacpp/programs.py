"""Finding and starting llama.cpp's programs, and the scratch files that they work on."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import filelock

from ...errors import InputError, RunError

SERVER, QUANTISER = "llama-server", "llama-quantize"
_PREFIX, _LOCK = "infoprune-scratch-", "lock"


def find(program: str) -> str:
    """On the PATH, or else beside this Python, where a conda environment has it."""
    if found := shutil.which(program) or shutil.which(program, path=Path(sys.executable).parent):
        return found
    raise InputError(
        f"This needs llama.cpp, and {program} is not on the PATH. Install it with "
        "`conda install -c conda-forge llama.cpp` or `brew install llama.cpp`."
    )


class Scratch:
    """A file in a folder that only this user can enter. Both go with this object."""

    def __init__(self, name: str) -> None:
        _remove_abandoned()
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX), name)
        (lock := filelock.FileLock(self.path.with_name(_LOCK), thread_local=False)).acquire()
        weakref.finalize(self, _remove, lock)

    def __fspath__(self) -> str:
        return str(self.path)


def _remove(lock: filelock.BaseFileLock) -> None:
    lock.release()
    shutil.rmtree(Path(lock.lock_file).parent, ignore_errors=True)


def _remove_abandoned() -> None:
    """A kill leaves scratch files behind, as large as the model. Nobody holds their lock any more."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # Also where the lock is held.
            # A folder with no file yet may be about to be locked.
            if folder.lstat().st_uid == os.getuid() and not folder.is_symlink() and any(folder.glob("*.*")):
                (lock := filelock.FileLock(folder / _LOCK, blocking=False)).acquire()
                _remove(lock)


def started(program: str, arguments: list[Any], log: IO[bytes]) -> subprocess.Popen[bytes]:
    """It ends with this process, also after a kill. The user's own settings for llama.cpp are left out."""
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    return subprocess.Popen(
        [
            find(program),
            *(os.fspath(each) if isinstance(each, os.PathLike) else str(each) for each in arguments),
        ],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        env={name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")},
        preexec_fn=(lambda: prctl(1, signal.SIGKILL)) if prctl else None,
        start_new_session=True,  # Ctrl-C is for the run, which saves its work first.
    )


def failure(program: str, log: IO[bytes]) -> RunError:
    log.seek(0)
    lines = log.read().decode(errors="replace").strip().splitlines() or ["it printed nothing"]
    cause = next((each for each in lines if "error" in each.lower()), lines[-1])
    return RunError(f"{program} failed: {cause.strip()[:300]}.")
