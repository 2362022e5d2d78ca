"""Randomness that depends only on where in a run it is drawn, never on what ran before."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np
import torch

Key = tuple[int, ...]


class Draw(IntEnum):
    """The numbers are part of every run's results: never change one."""

    SPLIT = 1
    WEIGHTS = 2
    ROUND = 3
    TRIALS = 4
    POLICY = 5
    EPOCH = 6
    STEP = 7
    REFIT = 8
    MOMENTS = 9
    CALIBRATION = 10
    CLUSTERS = 11
    BUCKETS = 12
    PROBES = 13
    LOADER = 14
    POOL = 15
    SWAPS = 16
    WRITING = 17


def generator(*key: int) -> np.random.Generator:
    return np.random.default_rng([len(key), *key])  # NumPy would ignore trailing zeros.


def seed_globals(*key: int) -> None:
    """Seed the generators that a model's dropout or a user's transforms draw from."""
    seed = int(generator(*key).integers(2**32))
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


@contextmanager
def globals_restored() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
