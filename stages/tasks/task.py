"""What a task is. Training, measuring and `predict` know nothing more of any."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
from torch import Tensor

from infoprune.errors import InputError, some
from infoprune.forward.logits import Logits
from infoprune.runs.records import Output, Preprocessing, Signature
from infoprune.structure.graph import Graph

from ..training.recipes import Recipe, recipe_for


@dataclass(frozen=True)
class Task(ABC):
    """An `output` below has a row per sample. It is a tensor, or with `every_output` a dict of them.

    `labels` are class numbers; or a sequence of whatever the data gives, if the task reads them as `raw`;
    or, if it reads `none`, what `reference` made of the starting model's answers.
    """

    classes: list[str]
    taken: Preprocessing | Signature
    graph: Graph  # Of the starting model.

    metric: ClassVar[str]  # The name of the one that decides.
    in_points: ClassVar[bool] = True  # Whether that counts out of 100.
    in_percent: ClassVar[bool] = False  # Whether its changes count in percent.
    lower_is_better: ClassVar[bool] = False
    reads: ClassVar[Literal["classes", "raw", "none"]] = "raw"
    output: ClassVar[Output] = "classes"
    matches: ClassVar[Output | None] = None
    goal: ClassVar[str] = ""  # In words, for the start of a run.
    gives_logits: ClassVar[bool] = False  # Then a last softmax is passed by, and one logit stands for two.
    entry: ClassVar[type[Logits]] = Logits  # What training calls the model through.
    every_output: ClassVar[bool] = False
    augments: ClassVar[bool] = False  # Whether a label outlives cropping and mixing of its image.
    swaps: ClassVar[bool] = False  # Whether retraining swaps the rare tokens of a text.
    bears_dropout: ClassVar[bool] = True
    columns: ClassVar[tuple[str, ...]] = ("output",)  # Of `predictions`.

    @property
    def recipe(self) -> Recipe:
        return recipe_for(self.taken)

    @classmethod
    def gives(cls, taken: Preprocessing | Signature) -> Output:
        """What the output of a model for this task is."""
        return cls.matches or cls.output

    @property
    def has_loss(self) -> bool:
        """Whether the training labels can teach the model anything."""
        return self.reads != "none"

    @property
    def output_scale(self) -> float:
        """How much larger the outputs are than the logits that the learning rates suit."""
        return 1

    def for_labels(self, labels: Any) -> Self:
        """Return the task with what its `loss` must know of the training labels."""
        return self

    def check_outputs(self, count: int, noun: str, axes: int = 2) -> None:
        if len(shape := self.graph.output.shape) > axes or (len(shape) < axes and count > 1):
            each = "token" if axes == 3 else "sample"
            raise InputError(f"The model must return {noun} for each {each}, not the shape {list(shape)}.")
        if (own := shape[-1] if len(shape) == axes else 1) != count:
            names = (
                f" ({some(self.classes, 5)}). If it has only some, list all in --classes"
                if self.classes
                else ""
            )
            raise InputError(f"The model gives {own} {noun}, but the data needs {count}{names}.")

    def check_fit(self, outputs: np.ndarray, labels: Any) -> None:  # noqa: B027
        """Refuse labels that a trained model's outputs show to be of another kind than it learnt."""

    def check(self, labels: Any = None) -> None:  # noqa: B027
        """Refuse a model whose output, or training labels that, do not suit the task."""

    @abstractmethod
    def loss(self, output: Any, labels: Any) -> Tensor:
        """The mean loss of a batch against its labels."""

    @abstractmethod
    def distillation_loss(self, output: Any, teacher_output: Any, temperature: float) -> Tensor:
        """The mean loss against the starting model. For a text, there is a row for each real token."""

    @abstractmethod
    def answers(self, output: Any, mask: Tensor | None) -> Tensor:
        """Keep what `quality` needs of an output, as a row per sample. `mask` marks the real tokens."""

    @abstractmethod
    def quality(self, answers: np.ndarray, labels: Any) -> np.ndarray:
        """Give each sample its points. Their mean is the metric, and their spread its interval."""

    def steady(self, answers: np.ndarray, labels: Any) -> np.ndarray | None:
        """Give points like `quality`'s that luck moves less, if there are any. The pick leans on them."""
        return None

    def other_metrics(self, answers: np.ndarray, labels: Any) -> dict[str, float]:
        """Give further figures, by name."""
        return {}

    def failure(self, answers: np.ndarray, start: np.ndarray, labels: Any) -> str | None:
        """Say what is broken against the starting model's answers, whatever the metric says."""
        is_constant = len(answers) > 1 and bool((np.ptp(answers, axis=0) <= 1e-6 * abs(answers).max()).all())
        return "It gives every sample the same answer." if is_constant else None

    def reference(self, answers: np.ndarray) -> np.ndarray:
        """Make labels from the starting model's answers, for a task that reads none."""
        return answers

    def labels_from(self, answers: np.ndarray, given: Any) -> np.ndarray:
        """The same, for a task that also needs what the data has `given` in place of labels."""
        return self.reference(answers)

    def groups(self, labels: Any) -> np.ndarray | None:
        """Give the class numbers that the estimators take. Without them, the outputs are clustered."""
        return None

    def balanced_like(self, outputs: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Self:
        """Return the task with a `loss` that keeps the balance of classes that these outputs have."""
        return self

    def survives_mirroring(self, outputs: np.ndarray, mirrored: np.ndarray, labels: np.ndarray) -> bool:
        """Whether the outputs for some images, and for their mirror images, show mirroring to be harmless."""
        return False

    def warn_of_start(self, metric: float) -> None:  # noqa: B027
        """Say if the starting model's metric suggests a mistake in the input."""

    def files(self, answers: np.ndarray, labels: Any) -> dict[str, np.ndarray]:
        """What else a stage keeps of each sample's answer."""
        return {}

    def predictions(self, output: Any, tokens: list[str | None]) -> list[list[Any]]:
        """Put a batch of one into rows of plain values. `tokens` are a text's, with None for special ones."""
        return [
            [
                {name: each[0].tolist() for name, each in output.items()}
                if self.every_output
                else output[0].tolist()
            ]
        ]


def rarest(flags: np.ndarray) -> np.ndarray:
    """Give each row the number of its rarest true column, or if it has none, the number after the last."""
    counts = np.where(flags & (flags.sum(0) > 1), flags.sum(0), np.inf)
    return np.where(np.isfinite(counts).any(1), counts.argmin(1), flags.shape[1])
