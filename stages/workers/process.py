"""State that belongs to the whole process. A library call leaves it as it was."""

import ctypes
import gc
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def process_restored() -> Iterator[None]:
    """Undo changes to the environment, the import path and logging."""
    environment, path, disabled = dict(os.environ), list(sys.path), logging.root.manager.disable
    try:
        yield
    finally:
        logging.disable(disabled)
        sys.path[:] = path
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


@contextmanager
def repeatable(on_gpu: bool) -> Iterator[None]:
    """Exact resume on a GPU needs its deterministic kernels. Gradients are on, whatever the caller set."""
    import torch

    with ExitStack() as stack, torch.inference_mode(False), torch.enable_grad():
        if on_gpu:
            stack.enter_context(process_restored())
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            stack.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.use_deterministic_algorithms(True, warn_only=True)
            torch.backends.cudnn.benchmark = False
        yield


@contextmanager
def collector_paused() -> Iterator[None]:
    """For making many objects that last: the garbage collector would sweep them again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def keep_freed_memory() -> None:
    """Stop glibc from handing activations back to the kernel, only to fault them in again each step.

    It cannot be undone, so only the command line does it.
    """
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := _glibc("mallopt"):
        mallopt(mmap_threshold, 32 * 2**20)
        mallopt(trim_threshold, 2**30)


def return_freed_memory() -> None:
    """Before work with large blocks, which glibc maps anew however much it holds in smaller ones."""
    if trim := _glibc("malloc_trim"):
        trim(0)


def _glibc(name: str) -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None
