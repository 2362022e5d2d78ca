"""Passages in order for a query. A cross-encoder scores each pair, and an embedder compares vectors."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from infoprune.errors import InputError
from infoprune.runs.records import Output, Preprocessing, Signature

from .regress import relative_squared_error
from .task import Task

DEPTH = 10  # The passages that NDCG counts.


def nearness(some: Tensor, others: Tensor, taken: Preprocessing | Signature) -> Tensor:
    """Compare each of some vectors with all others, by cosine unless the model names another similarity."""
    kind = getattr(taken, "similarity", "cosine")
    if norm := {"manhattan": 1, "euclidean": 2}.get(kind):
        return -torch.cdist(some, others, norm)
    return (
        functional.normalize(some) @ functional.normalize(others).T if kind == "cosine" else some @ others.T
    )


@dataclass(frozen=True)
class Rank(Task):
    """`labels` are `JUDGEMENT` records. Samples of one query depend on each other, so queries are counted."""

    top: float = 0  # The highest relevance among the training samples; 0 if they teach nothing.

    metric, goal, columns = f"NDCG@{DEPTH}", "put each query's relevant passages first", ("score",)

    @classmethod
    def gives(cls, taken: Preprocessing | Signature) -> Output:
        return "embedding" if getattr(taken, "prompts", ()) else "scores"

    @property
    def embeds(self) -> bool:
        return self.gives(self.taken) == "embedding"

    @property
    def has_loss(self) -> bool:
        return self.top > 0

    def for_labels(self, labels: np.ndarray) -> Self:
        # An embedder's batch does not hold a query together with its passages.
        return self if self.embeds else replace(self, top=float(np.nan_to_num(labels["relevance"]).max()))

    def check(self, labels: Any = None) -> None:
        if not self.embeds:
            self.check_outputs(1, "scores")

    def loss(self, output: Tensor, labels: np.ndarray) -> Tensor:
        if not self.has_loss:
            return 0 * output.sum()
        wanted = output.new_tensor(labels["relevance"] / self.top)
        return functional.binary_cross_entropy_with_logits(self._logits(output)[:, 0], wanted)

    def distillation_loss(self, output: Tensor, teacher_output: Tensor, temperature: float) -> Tensor:
        own, wanted = self._logits(output), self._logits(teacher_output)
        return temperature**2 * relative_squared_error(own, wanted, 0.01 if self.embeds else 1e-6)

    def answers(self, output: Tensor, mask: Tensor | None) -> Tensor:
        return output

    def quality(self, answers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return self._ndcg(answers, labels, DEPTH)

    def other_metrics(self, answers: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        return {"NDCG@1": float(self._ndcg(answers, labels, 1).mean())}

    def groups(self, labels: np.ndarray) -> np.ndarray | None:
        return np.ceil(4 * labels["relevance"] / self.top).astype(np.int64) if self.has_loss else None

    def predictions(self, output: Tensor, tokens: list[str | None]) -> list[list[Any]]:
        """An embedder's batch is the query and the passage."""
        return [[float(nearness(output[:1], output[1:], self.taken) if self.embeds else output)]]

    def scored(self, answers: np.ndarray, labels: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each query, the rows of its passages and their scores."""
        order, found = np.argsort(labels["query"], kind="stable"), []
        for rows in np.split(order, np.flatnonzero(np.diff(labels["query"][order])) + 1):
            passages = rows[~labels["is_query"][rows]]
            if self.embeds:
                query = torch.from_numpy(answers[rows[labels["is_query"][rows]]])
                found.append(
                    (passages, nearness(query, torch.from_numpy(answers[passages]), self.taken)[0].numpy())
                )
            else:
                found.append((passages, answers[passages, 0]))
        return found

    def _ndcg(self, answers: np.ndarray, labels: np.ndarray, depth: int) -> np.ndarray:
        """Queries whose passages are all alike in relevance are left out: any order is right for them."""
        from sklearn.metrics import ndcg_score

        pairs = [(labels["relevance"][rows], scores) for rows, scores in self.scored(answers, labels)]
        found = [ndcg_score(gains[None], scores[None], k=depth) for gains, scores in pairs if np.ptp(gains)]
        if len(found) < 2:
            raise InputError(
                "A held-out split needs two queries whose passages differ in relevance; one has "
                f"{len(found)}. List several passages for each query, or raise --val-share."
            )
        return 100 * np.array(found)

    def _logits(self, output: Tensor) -> Tensor:
        """A sigmoid would hide the order among the best passages, and among the worst."""
        is_squashed = not self.embeds and any(name.startswith("sigmoid") for name in self.graph.ending)
        return output.logit(1e-6) if is_squashed else output
