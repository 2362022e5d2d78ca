"""What a stage keeps of its answers to held-out samples, for the pick and the verdict."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from ..data.feed import Feed
    from ..tasks.evaluation import Evaluation

EVIDENCE = "evidence.npz"
_WIDEST = 16


def evidence_of(measured: Mapping[str, "Evaluation"], feeds: Mapping[str, "Feed"]) -> dict[str, np.ndarray]:
    """The arrays of a stage's `evidence.npz`, from its evaluation on each split."""
    arrays = {}
    for split, evaluation in measured.items():
        arrays[f"{split}_quality"] = evaluation.quality
        if evaluation.steady is not None:
            arrays[f"{split}_steady"] = evaluation.steady.astype(np.float32)
        if np.size(evaluation.answers):
            arrays[f"{split}_answers"] = _sketch(evaluation.answers)
        labels = getattr(feeds[split], "targets", None)
        if isinstance(labels, np.ndarray) and labels.ndim == 1 and labels.dtype.kind in "iu":
            arrays[f"{split}_labels"] = labels.astype(np.int32)
    return arrays


def _sketch(answers: np.ndarray) -> np.ndarray:
    """A fixed random projection keeps distances between wide answers, and too little to recover a sample."""
    rows = answers.reshape(len(answers), -1)
    if rows.shape[1] > _WIDEST:
        rows = rows @ np.random.RandomState(0).standard_normal((rows.shape[1], _WIDEST))
    return rows.astype(np.float32)
