"""Any number of labels for a sample. `labels` have a column for each, which is true where it applies."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from infoprune.errors import InputError

from ..judge.collapse import collapse_among
from . import pseudo_values
from .classify import sigmoid_divergence
from .task import Task, rarest


def f1_of_labels(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Give each sample its part in the F1 of all labels over 50%."""
    given = logits > 0
    return 100 * pseudo_values.of_ratio(2 * (given & labels).sum(1), given.sum(1) + labels.sum(1))


class Multilabel(Task):
    metric, output, gives_logits, augments = "mAP", "labels", True, True
    goal, columns = "give each sample all its labels", ("label", "probability")

    def check(self, labels: Any = None) -> None:
        self.check_outputs(len(self.classes), "labels")
        if any("softmax" in name for name in self.graph.ending):
            raise InputError("The model ends in a softmax, which gives one class. Let it return its logits.")

    def loss(self, output: Tensor, labels: np.ndarray) -> Tensor:
        wanted = output.new_tensor(labels)
        return output.shape[1] * functional.binary_cross_entropy_with_logits(output, wanted)

    def distillation_loss(self, output: Tensor, teacher_output: Tensor, temperature: float) -> Tensor:
        return sigmoid_divergence(output, teacher_output, temperature)

    def answers(self, output: Tensor, mask: Tensor | None) -> Tensor:
        return output

    def quality(self, answers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Average over the labels that some sample has."""
        if not len(present := np.flatnonzero(labels.any(0))):
            raise InputError("No held-out sample has a label. Raise --val-share, or give --val.")
        each = [pseudo_values.of_average_precision(answers[:, n], labels[:, n]) for n in present]
        return 100 * np.mean(each, 0)

    def other_metrics(self, answers: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        return {"F1": float(f1_of_labels(answers, labels).mean())}

    def failure(self, answers: np.ndarray, start: np.ndarray, labels: np.ndarray) -> str | None:
        before, after = ((labels & (each > 0)).sum(0) for each in (start, answers))
        return super().failure(answers, start, labels) or collapse_among(
            labels.sum(0), before, after, self.classes
        )

    def groups(self, labels: np.ndarray) -> np.ndarray | None:
        return rarest(labels)

    def predictions(self, output: Tensor, tokens: list[str | None]) -> list[list[Any]]:
        """A row for each label that is given; if none is, an empty label with the chance of that."""
        probabilities = output[0].sigmoid()
        given = [
            [name, round(each, 6)]
            for name, each in zip(self.classes, probabilities.tolist(), strict=True)
            if each > 0.5
        ]
        return sorted(given, key=lambda row: -row[1]) or [["", round(float((1 - probabilities).prod()), 6)]]
