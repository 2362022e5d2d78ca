"""Damage that an average hides: a constant answer, or a class that is lost."""

import numpy as np
from scipy.special import bdtr

from infoprune.errors import counted
from infoprune.runs.reader import RunFiles
from infoprune.runs.records import NEIGHBOURS, Result

_FALSE_ALARMS = 0.05  # Over all classes together.
_KEPT, _KEPT_IF_RARE = 0.5, 0.8  # Of a class's right answers. A rare one's loss hardly shows in the metric.
_COLLAPSED_SHARE = 0.25  # Of the starting model's lead over chance.
_COLLAPSED_SHARE_OF_NEIGHBOURS = 0.5  # They are close calls, so many change with little harm.


def class_failure(
    labels: np.ndarray, before: np.ndarray, after: np.ndarray, classes: list[str]
) -> str | None:
    """Say what is broken, from each sample's class and the two models' answers."""
    if len(np.unique(after)) == 1 < len(np.unique(labels)):
        return f"It gives every sample the same answer, {classes[int(after[0])]}."
    sizes, *right = (
        np.bincount(labels, each, len(classes)) for each in (None, before == labels, after == labels)
    )
    return collapse_among(sizes, right[0], right[1], classes)


def collapse_among(
    sizes: np.ndarray, before: np.ndarray, after: np.ndarray, classes: list[str]
) -> str | None:
    """Name a class that clearly keeps too few of its right answers, by a binomial test."""
    is_rare = sizes < sizes.sum() / max(1, np.count_nonzero(sizes)) / 2
    chances = bdtr(np.minimum(after, before), before.astype(int), np.where(is_rare, _KEPT_IF_RARE, _KEPT))
    if (
        chances[worst := int(chances.argmin())] * np.count_nonzero(before) >= _FALSE_ALARMS
        or not before.any()
    ):
        return None
    return (
        f"The class {classes[worst]} has collapsed: of its {sizes[worst]:.0f} samples, {before[worst]:.0f} "
        f"were found before and {after[worst]:.0f} are now."
    )


def collapse_of(folder: RunFiles, start: Result, end: Result, limit: float) -> str | None:
    """Say so if the stage has lost much of what the model knew, overall or in a class."""
    run, damage = folder.run(), end.failure
    share = _COLLAPSED_SHARE_OF_NEIGHBOURS if run.matches == "embedding" else _COLLAPSED_SHARE
    has_doubled = run.in_percent and 100 * (end.val / start.val - 1) > max(100, limit)
    if has_doubled or (
        run.in_points and start.val - end.val > max(5, limit, share * (start.val - _chance(folder)))
    ):
        damage = f"On validation, {run.metric} collapsed from {start.val:.1f} to {end.val:.1f}."
    elif end is not start and not damage and folder.has(0, "predictions.npy"):
        damage = class_failure(*answers_around(folder, end.stage), run.classes)
    return damage and f"{damage} Do not ship stage {end.stage}. {_cure(folder, end)}."


def answers_around(folder: RunFiles, stage: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each reported sample's class, the reference's answer, and the stage's."""
    labels, after = folder.array(stage, "predictions.npy").T
    return labels, folder.reference().array(0, "predictions.npy")[:, 1], after


def guessing_of(folder: RunFiles, start: Result, end: Result) -> str | None:
    """Say so if there is nothing to keep, or the stage is no better than a constant answer."""
    if (chance := _chance(folder)) and start.val < chance + 0.1 * (100 - chance):
        who = "The teacher" if folder.teacher() else "The starting model"
        return f"{who} is hardly better than chance. Check its classes and its input."
    if folder.run().metric == "exact match" and start.val < 5:
        return "The starting model gives hardly any of the answers. Train it for longer, with --train-epochs."
    if not folder.has(0, "predictions.npy"):
        return None
    # Each class counts alike, or a model that finds rare defects would lose to one that finds none.
    labels, answers = folder.array(end.stage, "predictions.npy").T
    sizes, right = np.bincount(labels), np.bincount(labels, answers == labels)
    is_guessing = np.count_nonzero(sizes) > 1 and (right / sizes.clip(1)).sum() <= 1
    return f"Stage {end.stage} is no better than a constant answer." if is_guessing else None


def _chance(folder: RunFiles) -> float:
    """What guessing scores, where that is known."""
    run = folder.run()
    if run.matches == "embedding":
        return 100 * NEIGHBOURS / (run.images["val"] - 1)
    return 100 / len(run.classes) if folder.has(0, "predictions.npy") else 0


def _cure(folder: RunFiles, stage: Result) -> str:
    if folder.teacher() and not folder.plan(stage.stage):
        return "This model does not come near its teacher: train it for longer, or start from a larger one"
    if not stage.epochs:
        return "A refit alone cannot repair this cut: raise --epochs, or cut less"
    if rate := folder.run().config["lr"]:
        return f"The likely cause is --lr {rate:g}: leave it out"
    if folder.run().config.get("minutes"):
        steps = counted(len(folder.log(stage.stage)), "step")
        return f"The time left it {steps} of retraining: give `infoprune resume` more --minutes, or cut less"
    return "The cut is probably too deep for this much retraining: raise --epochs, cut less, or lower --lr"
