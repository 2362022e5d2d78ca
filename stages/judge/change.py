"""What a stage has changed against stage 0, and how sure that is."""

import math
from dataclasses import dataclass

import numpy as np

from infoprune.runs.reader import RunFiles
from infoprune.runs.records import Result

_Z = 1.96


@dataclass(frozen=True)
class Change:
    """From stage 0 to the result."""

    split: str
    images: int  # Or other samples.
    top1: float  # Or the task's own metric.
    standard_error: float  # Of paired differences: both models saw the same samples.
    interval: tuple[float, float]  # 95%.
    speedup: float
    macs_cut: float
    params_cut: float
    bytes_before: int
    bytes_after: int


def change_of(folder: RunFiles, start: Result, end: Result) -> Change:
    gained = (folder.array(end.stage, "quality.npy") - folder.array(0, "quality.npy")) / 100
    low, high = paired_interval(gained)
    return Change(
        split="validation" if start.test is None else "test",
        images=len(gained),
        top1=100 * float(gained.mean()),
        standard_error=100 * float(gained.std()) / math.sqrt(max(1, len(gained) - 1)),
        interval=(low, min(high, 0) if folder.run().matches else high),
        speedup=end.speedup,
        macs_cut=1 - end.macs / max(1, start.macs),
        params_cut=1 - end.params / start.params,
        bytes_before=4 * start.params,
        bytes_after=(folder.stage_path(end.stage) / end.file).stat().st_size if end.file else 4 * end.params,
    )


def paired_interval(gained: np.ndarray) -> tuple[float, float]:
    """In points. Half a sample of each outcome is added (Agresti and Min, 2005), so it is never empty."""
    count = len(gained) + 2
    mean = float(gained.sum()) / count
    half = _Z * math.sqrt(((float(np.square(gained).sum()) + 1) / count - mean**2) / count)
    return 100 * max(min(-1, gained.min()), mean - half), 100 * min(max(1, gained.max()), mean + half)
