"""What a stage has changed against stage 0 or the teacher, and how sure that is."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtrit

from infoprune.runs.reader import RunFiles
from infoprune.runs.records import Accuracy, Result, Run


@dataclass(frozen=True)
class Loss:
    """Of quality, in the metric's units. Less is better."""

    mean: float
    standard_error: float
    low: float  # Of the 95% interval.
    high: float

    def against(self, limit: float) -> Accuracy:
        return "holds" if self.high <= limit else "fails" if self.low > limit else "unproven"


@dataclass(frozen=True)
class Change:
    """From the reference to the result."""

    split: str
    images: int  # Or other samples.
    top1: float  # Or the task's own metric, in its own direction.
    standard_error: float  # Of paired differences: both models saw the same samples.
    interval: tuple[float, float]  # 95%.
    speedup: float
    macs_cut: float
    params_cut: float
    bytes_before: int
    bytes_after: int


def paired_loss(before: np.ndarray, after: np.ndarray, step: float, candidates: int = 1) -> Loss:
    """Compare two models' quality, entry by entry, with Student's t.

    A metric that counts can stay the same on few samples by luck. So if entries are tied, the error gains a
    term in `step`, the most that one sample moves the metric. With no change at all, that is Wilson's bound.
    The interval holds for all `candidates` at once, and so for whichever these samples picked (Bonferroni).
    """
    lost, degrees = before - after, max(1, len(before) - 1)
    mean, error = float(lost.mean()), math.sqrt(lost.var() / degrees)
    tail, is_tied = 1 - 0.025 / candidates, len(np.unique(lost.round(9))) < len(lost)
    half = float(stdtrit(degrees, tail) * math.hypot(error, ndtri(tail) * step * is_tied))
    return Loss(mean, error, mean - half, mean + half)


def step_of(run: Run, before: np.ndarray, samples: int) -> float:
    return (100 if run.in_points else abs(float(before.mean()))) / samples


def loss_of(folder: RunFiles, stages: list[Result], stage: int) -> Loss:
    """On the test samples; or else on validation, where the interval allows for the picking."""
    if (reference := folder.reference()) is folder and not stage:
        return Loss(0, 0, 0, 0)
    run, has_test = folder.run(), stages[0].test is not None
    before, after = reference.array(0, "quality.npy"), folder.array(stage, "quality.npy")
    step = step_of(run, before, run.images["test" if has_test else "val"])
    loss = paired_loss(before, after, step, 1 if has_test else len(stages) - (reference is folder))
    return Loss(loss.mean, loss.standard_error, max(loss.low, 0), loss.high) if run.matches else loss


def as_change(loss: Loss, run: Run) -> tuple[float, tuple[float, float]]:
    """In the metric's own direction, with its interval."""
    if run.lower_is_better:
        return loss.mean, (loss.low, loss.high)
    return 0.0 - loss.mean, (0.0 - loss.high, 0.0 - loss.low)


def change_of(folder: RunFiles, stages: list[Result], stage: int) -> Change:
    run, end, loss = folder.run(), stages[stage], loss_of(folder, stages, stage)
    start = teacher.results()[0] if (teacher := folder.teacher()) else stages[0]
    (change, interval), file = as_change(loss, run), end.file and folder.stage_path(stage) / end.file
    return Change(
        split="validation" if start.test is None else "test",
        images=run.images["val" if start.test is None else "test"],
        top1=change,
        standard_error=loss.standard_error,
        interval=interval,
        speedup=end.speedup,
        macs_cut=1 - end.macs / max(1, start.macs),
        params_cut=1 - end.params / start.params,
        bytes_before=_weight_bytes(folder, start),
        bytes_after=file.stat().st_size if file and file.exists() else _weight_bytes(folder, end),
    )


def _weight_bytes(folder: RunFiles, stage: Result) -> int:
    """A language model keeps the type that it came in."""
    path = folder.stage_path(stage.stage) / "model.safetensors"
    return path.stat().st_size if folder.run().generation and path.exists() else 4 * stage.params
