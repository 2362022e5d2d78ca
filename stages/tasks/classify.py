"""One label per sample."""

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor
from torch.nn import functional

from infoprune.errors import InputError, some

from ..console import warn
from . import Task

_CLOSE_CALL = 0.2  # As a share of the usual lead of the likeliest class, so a model's confidence cancels.


class Classify(Task):
    metric_name = "top-1"

    def check(self, output_shape: tuple[int, ...], labels: np.ndarray | None = None) -> None:
        if labels is not None:
            _check_class_sizes(labels, self.classes)
        if len(output_shape) != 2:
            raise InputError(
                f"The model must return logits of shape [samples, classes], not {list(output_shape)}."
            )
        if output_shape[1] != len(self.classes):
            raise InputError(
                f"The model has {output_shape[1]} classes, but the data has {len(self.classes)} "
                f"({some(map(repr, self.classes), 5)}). Give the data that it was trained on, or a model "
                "with a head for these. If the data has only some of its classes, list them all with "
                "--classes."
            )

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(output, labels)

    def distillation_loss(self, output: Tensor, teacher_output: Tensor, temperature: float) -> Tensor:
        own, wanted = (functional.log_softmax(each / temperature, 1) for each in (output, teacher_output))
        return temperature**2 * functional.kl_div(own, wanted, reduction="batchmean", log_target=True)

    def answers(self, output: Tensor, mask: Tensor | None = None) -> Tensor:
        """The five likeliest classes, in order, and then their logits."""
        logits, classes = output.topk(min(5, len(self.classes)))
        return torch.cat([classes.double(), logits.double()], 1)

    def metrics(self, answers: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        right = np.hsplit(answers, 2)[0] == labels[:, None]
        return {f"top-{most}": 100 * int(right[:, :most].sum()) / len(right) for most in (1, 5)}

    def steady_metric(self, answers: np.ndarray, labels: np.ndarray) -> float:
        """Top-1 in which a close call counts in part, since it could as well have gone the other way."""
        classes, logits = np.hsplit(answers, 2)
        right, lead = classes == labels[:, None], logits[:, 0] - logits[:, 1]
        own = np.where(right, logits, logits[:, -1:]).max(1)
        margins = np.where(right[:, 0], lead, own - logits[:, 0])
        return 100 * float(ndtr(margins / (_CLOSE_CALL * np.median(lead) + 1e-30)).mean())

    def warn_of_start(self, metric: float) -> None:
        chance = 100 / len(self.classes)
        if metric < chance + 0.1 * (100 - chance):
            warn(
                f"The model's accuracy, {metric:.1f}%, is near chance ({chance:.1f}%). Likely causes are the "
                "class order (--classes) and, for images, the normalisation (--mean, --std, --image-size)."
            )


def _check_class_sizes(labels: np.ndarray, classes: list[str]) -> None:
    counts = np.bincount(labels, minlength=len(classes))
    if (usable := (counts >= 2).sum()) < 2:
        raise InputError(
            f"Scoring needs two classes with at least two training samples each; found {usable}."
        )
    if scarce := [name for name, count in zip(classes, counts, strict=True) if count < 2]:
        warn(f"Classes with fewer than two training samples are left out of scoring: {some(scarce, 5)}.")
