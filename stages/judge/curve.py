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
    losses: list[float]  # Of each stage against the reference, in the metric's units. Less is better.
    errors: list[float]  # Their standard errors.
    teacher: Result | None = None

    @property
    def reference(self) -> Result:
        """What speed and quality count against."""
        return self.teacher or self.stages[0]

    @property
    def candidates(self) -> list[Result]:
        """The stages that differ from the reference."""
        return self.stages if self.teacher else self.stages[1:]

    def careful_loss(self, stage: int) -> float:
        """What the pick holds against the limit."""
        return self.losses[stage] + _CARE * self.errors[stage]

    def is_past(self, stage: int, limit: float) -> bool:
        """Whether it is so clearly past the limit that more training would not bring it back."""
        return bool(self.stages[stage].failure) or self.losses[stage] - self.errors[stage] > 1.5 * limit


def curve_of(folder: RunFiles) -> Curve:
    """A teacher is no small change of stage 0, so the curve starts at stage 0 and is moved by their gap."""
    curve = _from_stage_0(folder)
    if not (curve.stages and (teacher := folder.teacher())):
        return curve
    gaps = np.subtract(*(each.arrays(0, EVIDENCE)["val_quality"] for each in (teacher, folder)))
    losses, errors = curve.losses + gaps.mean(), np.hypot(curve.errors, gaps.std() / np.sqrt(len(gaps)))
    return Curve(curve.stages, losses.tolist(), errors.tolist(), teacher.manifest(0).result)


def _from_stage_0(folder: RunFiles) -> Curve:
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
