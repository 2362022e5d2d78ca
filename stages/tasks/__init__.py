"""What a model is for. Nothing outside this package knows a loss or a metric."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from infoprune.table import Table


@dataclass(frozen=True)
class Task(ABC):
    classes: list[str]

    metric_name = ""

    @abstractmethod
    def check(self, output_shape: tuple[int, ...], labels: np.ndarray | None = None) -> None:
        """Refuse a model whose output, or training labels that, do not suit the task."""

    @abstractmethod
    def loss(self, output: Tensor, labels: Tensor) -> Tensor: ...

    @abstractmethod
    def distillation_loss(self, output: Tensor, teacher_output: Tensor, temperature: float) -> Tensor:
        """Both have a row for each sample, or for each real token."""

    @abstractmethod
    def answers(self, output: Tensor, mask: Tensor | None) -> Tensor:
        """What `metrics` needs of an output, as a row per sample. `mask` marks the real tokens of texts."""

    @abstractmethod
    def metrics(self, answers: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """In percent, where higher is better. The one under `metric_name` decides."""

    @abstractmethod
    def steady_metric(self, answers: np.ndarray, labels: np.ndarray) -> float:
        """On the scale of the metric that decides, but less moved by the luck of a small sample."""

    @abstractmethod
    def warn_of_start(self, metric: float) -> None:
        """Say if the starting model's metric suggests a mistake in the input."""

    def files(self, answers: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        """What a stage keeps of each sample's answer."""
        return self.predictions(answers, labels)

    @staticmethod
    def predictions(answers: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        return {"predictions.npy": np.stack([labels, answers[:, 0]], 1).astype(np.int32)}


TASKS: Table[type[Task]] = Table(
    __name__,
    {
        "classify": "classify:Classify",
        "match classes": "match:MatchClasses",
        "match tokens": "match:MatchTokens",
        "match embedding": "match:MatchNeighbours",
    },
)
