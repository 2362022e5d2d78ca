"""The best estimate of what each stage has lost, from all the stages' answers on validation."""

from dataclasses import dataclass

import numpy as np

from infoprune.runs.reader import RunFiles
from infoprune.runs.records import OWN_TASK, Result

from .estimate import from_parts, from_samples
from .evidence import EVIDENCE

GENERAL_ALLOWANCE = 2  # A language model may lose this many times the limit on general text.
_CARE = 0.3  # Standard errors. The fastest stage that seems to hold is more often lucky than not.


@dataclass(frozen=True)
class Curve:
    stages: list[Result]
    losses: list[float]  # Of each stage against stage 0, in the metric's units. Less is better.
    errors: list[float]  # Their standard errors.

    def careful_loss(self, stage: int) -> float:
        """What the pick holds against the limit."""
        return self.losses[stage] + _CARE * self.errors[stage]

    def is_past(self, stage: int, limit: float) -> bool:
        """Whether it is so clearly past the limit that more training would not bring it back."""
        return bool(self.stages[stage].failure) or self.losses[stage] - self.errors[stage] > 1.5 * limit


def curve_of(folder: RunFiles) -> Curve:
    run, stages = folder.run(), folder.results()
    evidence = [folder.arrays(each.stage, EVIDENCE) for each in stages]
    if len(stages) < 2 or not all(evidence):  # An earlier release kept only each stage's figure.
        sign = -1 if run.lower_is_better else 1
        return Curve(stages, [sign * (stages[0].val - each.val) for each in stages], [0.0] * len(stages))

    def stacked(name: str) -> np.ndarray:
        return np.stack([each.get(f"val_{name}", each["val_quality"]) for each in evidence]).astype(float)

    if run.in_points and run.task != OWN_TASK:
        losses, errors = from_samples(stacked("quality"), stacked("steady"))
    else:
        losses, errors = from_parts(stacked("quality"), stacked("answers"))
    if rises := [rise for each in stages[1:] if (rise := each.general_rise()) is not None]:
        losses = np.maximum(losses, np.array(rises) / GENERAL_ALLOWANCE)
    return Curve(stages, [0.0, *losses.tolist()], [0.0, *errors.tolist()])
