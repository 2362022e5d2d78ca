"""One class per sample."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax, ndtr
from torch import Tensor
from torch.nn import functional

from infoprune.errors import InputError, some

from ..console import warn
from ..judge.collapse import class_failure
from ..training.recipes import SMALL_CLASSIFIED, SMALL_IMAGES, Recipe
from .task import Task

_CLOSE_CALL = 0.2  # As a share of the usual lead of the likeliest class, so a model's confidence cancels.
_RIDGE = 0.02  # Leaves at zero the offsets that the samples say nothing of.
_KEPT_IN_ALL, _KEPT_IN_A_CLASS = 0.8, 0.25  # Of the right answers, for mirroring to count as harmless.


def softmax_divergence(output: Tensor, teacher_output: Tensor, temperature: float) -> Tensor:
    own, wanted = (functional.log_softmax(each / temperature, 1) for each in (output, teacher_output))
    return temperature**2 * functional.kl_div(own, wanted, reduction="batchmean", log_target=True)


def sigmoid_divergence(output: Tensor, teacher_output: Tensor, temperature: float) -> Tensor:
    """Each logit answers a question of its own."""
    own, wanted = (functional.pad(each.reshape(-1, 1), (1, 0)) for each in (output, teacher_output))
    return output.shape[1] * softmax_divergence(own, wanted, temperature)


class TopClass(Task):
    """Judges by the likeliest class, which comes first in each answer."""

    columns = ("label", "probability")

    def quality(self, answers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return 100.0 * (answers[:, 0] == labels)

    def failure(self, answers: np.ndarray, start: np.ndarray, labels: np.ndarray) -> str | None:
        return class_failure(labels, start[:, 0], answers[:, 0], self.classes)

    def files(self, answers: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        predictions = np.stack([labels, answers[:, 0]], 1).astype(np.int32)
        return super().files(answers, labels) | {"predictions.npy": predictions}


@dataclass(frozen=True)
class Classify(TopClass):
    offsets: tuple[float, ...] = ()  # Added to the logits in the loss.

    metric, reads, gives_logits, augments = "top-1", "classes", True, True

    @property
    def recipe(self) -> Recipe:
        return SMALL_CLASSIFIED if (usual := super().recipe) is SMALL_IMAGES else usual

    @property
    def has_sigmoids(self) -> bool:
        """Whether each of several classes has a probability of its own."""
        return self.graph.output.shape[-1] > 1 and any("sigmoid" in name for name in self.graph.ending)

    def check(self, labels: Any = None) -> None:
        if labels is not None:
            _check_class_sizes(labels, self.classes)
        if len(shape := self.graph.logits_shape) != 2:
            raise InputError(f"The model must return logits of shape [samples, classes], not {list(shape)}.")
        if shape[1] != len(self.classes):
            raise InputError(
                f"The model has {shape[1]} classes, but the data has {len(self.classes)} "
                f"({some(map(repr, self.classes), 5)}). Give the data that it was trained on, or a model "
                "with a head for these. If the data has only some of its classes, list them all with "
                "--classes. If it gives scores or several labels, pass --task regress or multilabel."
            )

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        output = output + output.new_tensor(self.offsets) if self.offsets else output
        if not self.has_sigmoids:
            return functional.cross_entropy(output, labels)
        wanted = functional.one_hot(labels, output.shape[1]).to(output)
        return output.shape[1] * functional.binary_cross_entropy_with_logits(output, wanted)

    def distillation_loss(self, output: Tensor, teacher_output: Tensor, temperature: float) -> Tensor:
        return (sigmoid_divergence if self.has_sigmoids else softmax_divergence)(
            output, teacher_output, temperature
        )

    def answers(self, output: Tensor, mask: Tensor | None = None) -> Tensor:
        """The five likeliest classes, in order, and then their logits."""
        logits, classes = output.topk(min(5, len(self.classes)))
        return torch.cat([classes.double(), logits.double()], 1)

    def steady(self, answers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """A close call counts in part, since it could as well have gone the other way."""
        classes, logits = np.hsplit(answers, 2)
        right, lead = classes == labels[:, None], logits[:, 0] - logits[:, 1]
        own = np.where(right, logits, logits[:, -1:]).max(1)
        margins = np.where(right[:, 0], lead, own - logits[:, 0])
        return 100 * ndtr(margins / (_CLOSE_CALL * np.median(lead) + 1e-30))

    def other_metrics(self, answers: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        top5 = 100 * int((np.hsplit(answers, 2)[0] == labels[:, None]).sum()) / len(labels)
        return {"top-5": top5, "steady": float(self.steady(answers, labels).mean())}

    def groups(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def balanced_like(self, outputs: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Self:
        """A model that was trained on balanced batches would be pulled towards the data's common classes.

        With the offsets that fit it to these labels best, the loss has no such pull (Menon et al., 2021).
        """
        wanted = np.eye(outputs.shape[1])[labels]
        if self.has_sigmoids:
            wanted, outputs = np.stack([1 - wanted, wanted], 2), np.stack([0 * outputs, outputs], 2)

        def loss_and_slope(offsets: np.ndarray) -> tuple[float, np.ndarray]:
            logs = log_softmax(outputs + (np.outer(offsets, [0, 1]) if self.has_sigmoids else offsets), -1)
            slopes = np.tensordot(weights, np.exp(logs) - wanted, 1).reshape(len(offsets), -1)[:, -1]
            return _RIDGE * offsets @ offsets / 2 - np.tensordot(
                weights, logs * wanted, 1
            ).sum(), _RIDGE * offsets + slopes

        fitted = minimize(loss_and_slope, np.zeros(outputs.shape[1]), jac=True, method="L-BFGS-B")
        return replace(self, offsets=tuple(fitted.x.tolist()))

    def survives_mirroring(self, outputs: np.ndarray, mirrored: np.ndarray, labels: np.ndarray) -> bool:
        right = outputs.argmax(1) == labels
        before, after = (
            np.bincount(labels, each) for each in (right, right & (mirrored.argmax(1) == labels))
        )
        knows = right.mean() > 1.5 / len(self.classes)  # A model that guesses shows nothing.
        is_lost = (before >= 4) & (after <= _KEPT_IN_A_CLASS * before)
        return bool(knows and after.sum() >= _KEPT_IN_ALL * before.sum() and not is_lost.any())

    def warn_of_start(self, metric: float) -> None:
        chance = 100 / len(self.classes)
        if metric < chance + 0.1 * (100 - chance):
            warn(
                f"The model's accuracy, {metric:.1f}%, is near chance ({chance:.1f}%). Likely causes are the "
                "class order (--classes) and, for images, the normalisation (--mean, --std, --image-size)."
            )

    def predictions(self, output: Tensor, tokens: list[str | None]) -> list[list[Any]]:
        return likeliest(output.sigmoid() if self.has_sigmoids else output.softmax(1), self.classes)


def likeliest(probabilities: Tensor, classes: list[str]) -> list[list[Any]]:
    """For each row, its class and that one's probability."""
    highest, numbers = probabilities.max(1)
    return [[classes[n], round(each, 6)] for n, each in zip(numbers.tolist(), highest.tolist(), strict=True)]


def _check_class_sizes(labels: np.ndarray, classes: list[str]) -> None:
    counts = np.bincount(labels, minlength=len(classes))
    if (usable := (counts >= 2).sum()) < 2:
        raise InputError(
            f"Scoring needs two classes with at least two training samples each; found {usable}."
        )
    if scarce := [name for name, count in zip(classes, counts, strict=True) if count < 2]:
        warn(f"Classes with fewer than two training samples are left out of scoring: {some(scarce, 5)}.")
