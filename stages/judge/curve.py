"""The best estimate of what each stage has lost, from all the stages' answers on validation."""

from dataclasses import dataclass

import numpy as np

from infoprune.runs.reader import RunFiles
from infoprune.runs.records import Result

from .evidence import EVIDENCE


@dataclass(frozen=True)
class Curve:
    stages: list[Result]
    losses: list[float]  # Of each stage against stage 0, in the metric's units. Less is better.
    errors: list[float]  # Their standard errors.

    def has_fallen(self, limit: float) -> bool:
        """Whether the last stage is so clearly past the limit that more training would not bring it back."""
        return bool(self.stages[-1].failure) or self.losses[-1] - self.errors[-1] > 1.5 * limit


def curve_of(folder: RunFiles) -> Curve:
    stages = folder.results()
    if len(stages) < 2 or not all(folder.has(each.stage, EVIDENCE) for each in stages):
        sign = -1 if folder.run().lower_is_better else 1
        return Curve(stages, [sign * (stages[0].val - each.val) for each in stages], [0.0] * len(stages))
    quality = np.stack([folder.arrays(each.stage, EVIDENCE)["val_quality"] for each in stages])
    lost = quality[0] - quality
    return Curve(stages, lost.mean(1).tolist(), (lost.std(1) / np.sqrt(lost.shape[1])).tolist())
