"""No labels: the model is to go on giving the starting model's answers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from infoprune.errors import InputError
from infoprune.runs.records import NEIGHBOURS, Output
from infoprune.structure.graph import Graph

from ..judge.collapse import collapse_among
from .classify import TopClass, likeliest, sigmoid_divergence, softmax_divergence
from .task import Task

_ROWS_AT_ONCE = 1024
_LOST_VARIANCE = 0.1  # Of outputs that may be scores.
_PER_CHANGED_CLASS = 3  # More is let pass where agreement shows the loss as well.


def output_of(graph: Graph) -> Output:
    """What a model's output is, where its source does not say."""
    if len(graph.output.shape) == 3:
        return "tokens"
    if np.prod(graph.output.shape) == 1:
        return "scores"
    if any("sigmoid" in name for name in graph.ending):
        return "labels"
    if graph.squashed:
        return "classes"
    return "classes" if graph.head and not any("norm" in name for name in graph.ending) else "embedding"


def relative_squared_error(output: Tensor, teacher_output: Tensor, least: float) -> Tensor:
    """As a share of the spread between samples, or of `least` times their square if that is more."""
    spread = (teacher_output - teacher_output.mean(0)).square().mean()
    return functional.mse_loss(output, teacher_output) / spread.maximum(
        least * teacher_output.square().mean() + 1e-30
    )


class Match(Task):
    """The starting model's answers stand in for the labels of held-out samples."""

    metric, reads, augments = "agreement", "none", True

    def check(self, labels: Any = None) -> None:
        if len(self.graph.logits_shape) != 2:
            raise InputError(
                "Without labels, the model must return logits or a vector for each sample, or logits for "
                f"each token of a text. It returns the shape {list(self.graph.output.shape)}."
            )

    def loss(self, output: Tensor, labels: Any) -> Tensor:
        return 0 * output.sum()  # A step that is timed without a teacher still needs its gradients.

    def answers(self, output: Tensor, mask: Tensor | None) -> Tensor:
        return output

    def files(self, answers: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        return {"agreement.npy": self.quality(answers, labels) / 100}


class MatchClasses(TopClass, Match):
    matches, gives_logits, goal = "classes", True, "agree with the starting model's class"

    def distillation_loss(self, output: Tensor, teacher_output: Tensor, temperature: float) -> Tensor:
        return softmax_divergence(output, teacher_output, temperature)

    def answers(self, output: Tensor, mask: Tensor | None) -> Tensor:
        return output.argmax(1, keepdim=True)

    def reference(self, answers: np.ndarray) -> np.ndarray:
        return answers[:, 0].astype(np.int64)

    def predictions(self, output: Tensor, tokens: list[str | None]) -> list[list[Any]]:
        return likeliest(output.softmax(1), self.classes)


class MatchOutputs(MatchClasses):
    """A last linear layer may give logits or scores, so both the highest output and the values must stay."""

    goal = "keep the starting model's class, and its values in case they are scores"

    def distillation_loss(self, output: Tensor, teacher_output: Tensor, temperature: float) -> Tensor:
        values = (temperature**2 - 1) * relative_squared_error(output, teacher_output, 1e-6)
        return super().distillation_loss(output, teacher_output, temperature) + values

    def answers(self, output: Tensor, mask: Tensor | None) -> Tensor:
        return torch.cat([super().answers(output, mask), output], 1)

    def failure(self, answers: np.ndarray, start: np.ndarray, labels: np.ndarray) -> str | None:
        lost = np.square(answers - start)[:, 1:].mean() / max(start[:, 1:].var(0).mean(), 1e-30)
        if lost <= max(_LOST_VARIANCE, _PER_CHANGED_CLASS * np.mean(answers[:, 0] != labels)):
            return super().failure(answers, start, labels)
        return (
            f"Its values have changed by {lost:.0%} of their variance. If only the highest one counts, pass "
            "--task match-classes; if all do, --task match-scores."
        )


class MatchLabels(Match):
    """Agreement is the F1 of the labels that are given, since most are given by neither model."""

    matches, gives_logits, goal = "labels", True, "give each sample the labels that the starting model does"
    columns = ("label", "probability")

    def distillation_loss(self, output: Tensor, teacher_output: Tensor, temperature: float) -> Tensor:
        return sigmoid_divergence(output, teacher_output, temperature)

    def reference(self, answers: np.ndarray) -> np.ndarray:
        if not (answers > 0).any():
            raise InputError("The model gives no held-out sample any label. Give samples that it is for.")
        return answers > 0

    def quality(self, answers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        given = answers > 0
        return 100 * (1 - (given != labels).sum(1) / (given.sum(1) + labels.sum(1)).mean())

    def failure(self, answers: np.ndarray, start: np.ndarray, labels: np.ndarray) -> str | None:
        before, after = labels.sum(0), (labels & (answers > 0)).sum(0)
        return super().failure(answers, start, labels) or collapse_among(before, before, after, self.classes)

    def predictions(self, output: Tensor, tokens: list[str | None]) -> list[list[Any]]:
        """A row for each label that is given; if none is, an empty label with the chance of that."""
        probabilities = output[0].sigmoid()
        given = [
            [name, round(each, 6)]
            for name, each in zip(self.classes, probabilities.tolist(), strict=True)
            if each > 0.5
        ]
        return sorted(given, key=lambda row: -row[1]) or [["", round(float((1 - probabilities).prod()), 6)]]


class MatchScores(Match):
    """Agreement is R²: the share of the scores' variance that is kept, which bounds their error and rank."""

    matches, goal = "scores", "keep the starting model's scores"
    columns = ("score",)

    def distillation_loss(self, output: Tensor, teacher_output: Tensor, temperature: float) -> Tensor:
        return temperature**2 * relative_squared_error(output, teacher_output, 1e-6)

    def reference(self, answers: np.ndarray) -> np.ndarray:
        if not answers.var(0).any():
            raise InputError("The model gives every held-out sample the same score. Check its weights.")
        return answers

    def quality(self, answers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Each score counts alike, whatever its scale."""
        varies = labels.var(0) > 0
        return 100 * (1 - (np.square(answers - labels)[:, varies] / labels.var(0)[varies]).mean(1))

    def other_metrics(self, answers: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        return {"rmse": float(np.sqrt(np.square(answers - labels).mean()))}

    def predictions(self, output: Tensor, tokens: list[str | None]) -> list[list[Any]]:
        return [[output[0].squeeze().tolist()]]


class MatchNeighbours(Match):
    matches, goal = (
        "embedding",
        f"keep each sample's {NEIGHBOURS} nearest neighbours under the starting model",
    )
    columns = ("embedding",)

    def distillation_loss(self, output: Tensor, teacher_output: Tensor, temperature: float) -> Tensor:
        return temperature**2 * relative_squared_error(output, teacher_output, 0.01)

    def reference(self, answers: np.ndarray) -> np.ndarray:
        """Each sample's nearest others, by cosine unless the model names another similarity."""
        if len(answers) < 2 * NEIGHBOURS:
            raise InputError(
                f"Agreement counts {NEIGHBOURS} neighbours, so a held-out split needs at least "
                f"{2 * NEIGHBOURS} samples; one has {len(answers)}. Raise --val-share, or give more."
            )
        vectors, found, kind = torch.from_numpy(answers), [], getattr(self.taken, "similarity", "cosine")
        vectors = functional.normalize(vectors, dim=1) if kind == "cosine" else vectors
        norm = {"manhattan": 1, "euclidean": 2}.get(kind)
        for start in range(0, len(vectors), _ROWS_AT_ONCE):
            some = vectors[start : start + _ROWS_AT_ONCE]
            nearness = -torch.cdist(some, vectors, norm) if norm else some @ vectors.T
            nearness.diagonal(start).fill_(-torch.inf)
            found.append(nearness.topk(NEIGHBOURS).indices)
        return torch.cat(found).numpy()

    def quality(self, answers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return 100 * (self.reference(answers)[:, :, None] == labels[:, None]).sum((1, 2)) / NEIGHBOURS
