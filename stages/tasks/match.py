"""No labels: the model is to go on giving the starting model's answers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from infoprune.errors import InputError
from infoprune.runs.records import NEIGHBOURS, Output
from infoprune.structure.graph import Graph

from ..data.splits import NO_TOKEN, Tagged
from .classify import TopClass, likeliest, softmax_divergence
from .multilabel import Multilabel, f1_of_labels
from .rank import DEPTH, Rank, nearness
from .regress import Regress, relative_squared_error
from .tag import Tag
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

    def groups(self, labels: np.ndarray) -> None:
        return None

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
        values = (temperature**2 - 1) * relative_squared_error(output, teacher_output)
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


class MatchLabels(Match, Multilabel):
    """Agreement is the F1 of the labels that are given, since most are given by neither model."""

    matches, goal = "labels", "give each sample the labels that the starting model does"

    def reference(self, answers: np.ndarray) -> np.ndarray:
        if not (answers > 0).any():
            raise InputError("The model gives no held-out sample any label. Give samples that it is for.")
        return answers > 0

    def quality(self, answers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return f1_of_labels(answers, labels)

    def other_metrics(self, answers: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        return {}


class MatchScores(Match, Regress):
    matches, goal = "scores", "keep the starting model's scores"

    def reference(self, answers: np.ndarray) -> np.ndarray:
        if not answers.var(0).any():
            raise InputError("The model gives every held-out sample the same score. Check its weights.")
        return answers


class MatchEntities(Match, Tag):
    """With no words given, each token is one."""

    matches, goal = "tokens", "find the entities that the starting model finds"

    def check(self, labels: Any = None) -> None:
        if not self.longest:
            super().check()

    answers = Tag.answers

    def reference(self, answers: np.ndarray) -> np.ndarray:
        labels = np.fromiter(
            (Tagged.in_order(row[row != NO_TOKEN].astype(np.int64)) for row in answers), object
        )
        if not any(self.wanted(labels)):
            raise InputError("The tagger finds no entity in the held-out texts. Give texts that it is for.")
        return labels


class MatchOrder(Rank):
    """The starting model's best passage has the grade 10, and its tenth 1. Each grade doubles the gain."""

    reads, matches, goal = "none", "scores", "keep the starting model's order of each query's passages"

    def labels_from(self, answers: np.ndarray, given: np.ndarray) -> np.ndarray:
        labels = given.copy()
        for rows, scores in self.scored(answers, given):
            better = np.sort(-scores).searchsorted(-scores)
            labels["relevance"][rows] = 2.0 ** np.maximum(0, DEPTH - better) - 1
        return labels


class MatchNeighbours(Match):
    matches, goal = (
        "embedding",
        f"keep each sample's {NEIGHBOURS} nearest neighbours under the starting model",
    )
    columns = ("embedding",)

    def distillation_loss(self, output: Tensor, teacher_output: Tensor, temperature: float) -> Tensor:
        return temperature**2 * relative_squared_error(output, teacher_output, 0.01)

    def reference(self, answers: np.ndarray) -> np.ndarray:
        """Each sample's nearest others."""
        if len(answers) < 2 * NEIGHBOURS:
            raise InputError(
                f"Agreement counts {NEIGHBOURS} neighbours, so a held-out split needs at least "
                f"{2 * NEIGHBOURS} samples; one has {len(answers)}. Raise --val-share, or give more."
            )
        vectors, found = torch.from_numpy(answers), []
        for start in range(0, len(vectors), _ROWS_AT_ONCE):
            near = nearness(vectors[start : start + _ROWS_AT_ONCE], vectors, self.taken)
            near.diagonal(start).fill_(-torch.inf)
            found.append(near.topk(NEIGHBOURS).indices)
        return torch.cat(found).numpy()

    def quality(self, answers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return 100 * (self.reference(answers)[:, :, None] == labels[:, None]).sum((1, 2)) / NEIGHBOURS
