"""No labels: the model is to go on giving the starting model's answers."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from infoprune.errors import InputError
from infoprune.forward.tokens import real_rows
from infoprune.saved.records import NEIGHBOURS, Output
from infoprune.structure.graph import Graph, ancestors

from . import Task
from .classify import Classify

_ROWS_AT_ONCE = 1024
_NO_TOKEN = -1


def output_of(graph: Graph) -> Output:
    """What a model's output is, where its source does not say."""
    tail = ancestors(graph.output, lambda op, _: op.macs > 0)
    if len(graph.output.shape) == 3:
        return "tokens"
    is_normalised = any("norm" in op.name for op in tail)
    return "classes" if graph.head and not is_normalised else "embedding"


class Match(Task):
    """The starting model's answers stand in for the labels of held-out samples."""

    metric_name = "agreement"

    @abstractmethod
    def reference(self, answers: np.ndarray) -> np.ndarray:
        """From the starting model's answers, what `metrics` takes as labels."""

    @abstractmethod
    def agreement(self, answers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Each sample's part. Their mean is the share that agrees."""

    def check(self, output_shape: tuple[int, ...], labels: np.ndarray | None = None) -> None:
        if len(output_shape) != 2:
            raise InputError(
                "Without labels, the model must return logits or a vector for each sample, or logits for "
                f"each token of a text. It returns the shape {list(output_shape)}."
            )

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        return 0 * output.sum()  # A step that is timed without a teacher still needs its gradients.

    def metrics(self, answers: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        return {self.metric_name: round(100 * float(self.agreement(answers, labels).mean()), 10)}

    def steady_metric(self, answers: np.ndarray, labels: np.ndarray) -> float:
        return self.metrics(answers, labels)[self.metric_name]

    def files(self, answers: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        return {"agreement.npy": self.agreement(answers, labels)}

    def warn_of_start(self, metric: float) -> None:
        """The starting model agrees with itself."""


class MatchClasses(Match):
    distillation_loss = Classify.distillation_loss

    def answers(self, output: Tensor, mask: Tensor | None) -> Tensor:
        return output.argmax(1, keepdim=True)

    def reference(self, answers: np.ndarray) -> np.ndarray:
        return answers[:, 0].astype(np.int64)

    def agreement(self, answers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return (answers[:, 0] == labels).astype(float)

    def files(self, answers: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        return super().files(answers, labels) | self.predictions(answers, labels)


@dataclass(frozen=True)
class MatchTokens(Match):
    longest: int = 0  # Text, in tokens.

    distillation_loss = Classify.distillation_loss

    def check(self, output_shape: tuple[int, ...], labels: np.ndarray | None = None) -> None:
        if not self.longest:
            super().check(output_shape)

    def answers(self, output: Tensor, mask: Tensor | None) -> Tensor:
        assert mask is not None
        tags = torch.full((len(output), self.longest), _NO_TOKEN, device=output.device)
        tags[:, : mask.shape[1]][mask] = real_rows(output, mask).argmax(1)
        return tags

    def reference(self, answers: np.ndarray) -> np.ndarray:
        return answers.astype(np.int64)

    def agreement(self, answers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        real = labels != _NO_TOKEN
        return ((answers == labels) & real).sum(1) / real.sum(1).mean()


class MatchNeighbours(Match):
    def distillation_loss(self, output: Tensor, teacher_output: Tensor, temperature: float) -> Tensor:
        """The squared error, as a share of the spread between samples: what all have in common is free."""
        spread = (teacher_output - teacher_output.mean(0)).square().mean()
        least = 0.01 * teacher_output.square().mean() + 1e-30
        return temperature**2 * functional.mse_loss(output, teacher_output) / spread.maximum(least)

    def answers(self, output: Tensor, mask: Tensor | None) -> Tensor:
        return output

    def reference(self, answers: np.ndarray) -> np.ndarray:
        """Each sample's nearest others, by cosine."""
        if len(answers) < 2 * NEIGHBOURS:
            raise InputError(
                f"Agreement counts {NEIGHBOURS} neighbours, so a held-out split needs at least "
                f"{2 * NEIGHBOURS} samples; one has {len(answers)}. Raise --val-share, or give more."
            )
        vectors, found = functional.normalize(torch.from_numpy(answers), dim=1), []
        for start in range(0, len(vectors), _ROWS_AT_ONCE):
            cosines = vectors[start : start + _ROWS_AT_ONCE] @ vectors.T
            cosines.diagonal(start).fill_(-2)
            found.append(cosines.topk(NEIGHBOURS).indices)
        return torch.cat(found).numpy()

    def agreement(self, answers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return (self.reference(answers)[:, :, None] == labels[:, None]).sum((1, 2)) / NEIGHBOURS
