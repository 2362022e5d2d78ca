"""One number for a sample, or several. `labels` have a column for each."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor
from torch.nn import functional

from infoprune.errors import InputError

from . import pseudo_values
from .task import Task

_BINS = 10  # Of the labels, for the estimators.
_LOST_TO_SCALE = 0.25  # Of the labels' variance.


def relative_squared_error(output: Tensor, teacher_output: Tensor, least: float = 1e-6) -> Tensor:
    """As a share of the spread between samples, or of `least` times their square if that is more."""
    spread = (teacher_output - teacher_output.mean(0)).square().mean()
    return functional.mse_loss(output, teacher_output) / spread.maximum(
        least * teacher_output.square().mean() + 1e-30
    )


@dataclass(frozen=True)
class Regress(Task):
    """R² decides: the share of the labels' variance that is explained, which bounds error and correlation."""

    spreads: tuple[float, ...] = ()  # The standard deviation of each column of the training labels.

    metric, output, goal, columns = "R2", "scores", "give each sample its score", ("score",)
    bears_dropout = False  # Its noise goes straight into a score, and scores shift once it is off.

    @property
    def output_scale(self) -> float:
        is_plain = self.graph.ending <= {"linear", "squeeze", "flatten", "view", "reshape"}
        return min(self.spreads) if self.spreads and is_plain else 1

    def for_labels(self, labels: np.ndarray) -> Self:
        return replace(self, spreads=tuple(labels.std(0).tolist()))

    def check(self, labels: Any = None) -> None:
        self.check_outputs(len(self.spreads) or len(self.classes) or 1, "scores")
        if labels is not None and not all(self.spreads):
            raise InputError("A score is the same for all training samples. See --label-column.")

    def check_fit(self, outputs: np.ndarray, labels: np.ndarray) -> None:
        """On another scale, retraining would move the scores, and that gain would hide any loss."""
        correlation = self.other_metrics(outputs, labels)["pearson"]
        if correlation**2 - self.quality(outputs, labels).mean() / 100 > _LOST_TO_SCALE and correlation > 0.5:
            own, wanted = (f"{each.min():.3g} to {each.max():.3g}" for each in (outputs, labels))
            raise InputError(
                f"The model's scores run from {own}, and the labels from {wanted}. Put the labels on its "
                "scale, teach it theirs with --train-epochs, or keep its scores with --task match."
            )

    def loss(self, output: Tensor, labels: np.ndarray) -> Tensor:
        return ((output - output.new_tensor(labels)) / output.new_tensor(self.spreads)).square().mean()

    def distillation_loss(self, output: Tensor, teacher_output: Tensor, temperature: float) -> Tensor:
        scale = output.new_tensor(self.spreads or 1.0)
        return temperature**2 * relative_squared_error(output / scale, teacher_output / scale)

    def answers(self, output: Tensor, mask: Tensor | None) -> Tensor:
        return output

    def quality(self, answers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Each score counts alike, whatever its scale."""
        from sklearn.metrics import r2_score

        if not (varies := np.ptp(labels, axis=0) > 0).any():
            raise InputError("All held-out samples have the same score. Raise --val-share, or give --val.")
        errors, spreads = (np.square(each - labels)[:, varies] for each in (answers, labels.mean(0)))
        unexplained = pseudo_values.of_ratio(errors, spreads).mean(1)
        return 100 * (r2_score(labels[:, varies], answers[:, varies]) + unexplained.mean() - unexplained)

    def other_metrics(self, answers: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        from scipy.stats import pearsonr, spearmanr
        from sklearn.metrics import root_mean_squared_error

        pairs = [pair for pair in zip(answers.T, labels.T, strict=True) if np.ptp(pair, axis=1).all()]
        return {
            name: float(np.mean([function(*pair).statistic for pair in pairs] or 0))
            for name, function in {"pearson": pearsonr, "spearman": spearmanr}.items()
        } | {"rmse": float(root_mean_squared_error(labels, answers))}

    def groups(self, labels: np.ndarray) -> np.ndarray | None:
        _, level, sizes = np.unique(labels[:, 0], return_inverse=True, return_counts=True)
        middles = (sizes.cumsum() - sizes / 2) / len(labels)
        return (min(_BINS, len(labels) // 2) * middles).astype(np.int64)[level]

    def predictions(self, output: Tensor, tokens: list[str | None]) -> list[list[Any]]:
        return [[output[0].squeeze().tolist()]]
