"""The next token. A model's output here is what its head reads, and the head is the starting model's."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from infoprune.language.head import Head, States
from infoprune.runs.records import GENERAL, Generation, Signature

from ..data.feed import Feed
from ..language.comparison import Comparison
from ..language.passages import Passages
from ..language.samples import passages_of
from ..training.recipes import Recipe, recipe_for
from ..workers.group import Workers
from . import pseudo_values
from .evaluation import Evaluation
from .task import Task

_WORST = 50  # Nats a token. Any more would overflow.
_RATE_PER_WEIGHT = 0.5  # Of the optimizer's usual rate, for weights of size 1.


@dataclass(frozen=True)
class Generate(Task):
    comparison: Comparison
    heads: dict[object, Head] = field(default_factory=dict)  # By device and type.

    output, entry, columns = "text", States, ("output",)

    def __post_init__(self) -> None:
        is_narrow = self.generation.is_narrow
        vars(self).update(
            metric="exact match" if is_narrow else "perplexity",
            goal="give each prompt its answer" if is_narrow else "write as the starting model does",
            in_points=is_narrow,
            in_percent=not is_narrow,
            lower_is_better=not is_narrow,
        )

    @property
    def generation(self) -> Generation:
        assert isinstance(self.taken, Signature) and self.taken.generation
        return self.taken.generation

    @property
    def recipe(self) -> Recipe:
        """Learning plain text itself would lower its perplexity without mending the model."""
        usual = recipe_for(self.taken)
        labels = usual.labels if "answers" in self.generation.data else 0
        return replace(usual, labels=labels, rate_share=_RATE_PER_WEIGHT * self.generation.weight_size)

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        return self.mixed_loss(output, labels, 1, None)

    def distillation_loss(self, output: Tensor, teacher_output: Tensor, temperature: float) -> Tensor:
        return self.mixed_loss(output, None, 0, teacher_output)

    def mixed_loss(
        self, states: Tensor, labels: Tensor | None, share: float, wanted: Tensor | None
    ) -> Tensor:
        """So much of the loss on the labels, plus the divergence from the teacher. There is a row a token.

        Each few rows' gradient is taken at once, so that their logits can go.
        """
        device = states.device
        kind = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        head, slopes, total = self.head_on(device, kind), torch.empty_like(states), states.new_zeros(())
        for part in head.parts(len(states)):
            rows = states[part].detach().requires_grad_()
            logits = head(rows)
            with torch.no_grad():  # By hand, this takes half as many passes over the logits.
                logs, slope = logits.log_softmax(1), logits.softmax(1)
                slope *= share + (wanted is not None)
                if labels is not None:
                    places = torch.arange(len(rows)), labels[part]
                    total -= share * logs[places].sum()
                    slope[places] -= share
                if wanted is not None:
                    theirs = head(wanted[part])
                    slope -= (chances := theirs.softmax(1))
                    total += theirs.log_softmax(1).sub_(logs).mul_(chances).sum()
            slopes[part] = torch.autograd.grad(logits, rows, slope)[0]
        return (total + ((states - states.detach()) * slopes).sum()) / len(states)

    def head_on(self, device: torch.device, autocast: torch.dtype | None) -> Head:
        """As a step's products take it, so that it is moved and rounded once. It never trains."""
        kind = autocast or torch.float32
        if (device, kind) not in self.heads:
            self.heads[device, kind] = Head.of(self.comparison.original).to(device, kind)
        return self.heads[device, kind]

    def answers(self, output: Tensor, mask: Tensor | None) -> Tensor:
        raise AssertionError("It evaluates itself.")

    def quality(self, answers: np.ndarray, labels: Any) -> np.ndarray:
        """From each passage's sums. A perplexity counts in percent of the starting model's, negated."""
        if self.in_points:
            return 100.0 * (answers["wrong"] == 0)
        rises = pseudo_values.of_ratio(answers["loss"] - answers["loss before"], answers["tokens"])
        return -100 * math.exp(min(_WORST, rises.mean())) * (1 + rises - rises.mean())

    def failure(self, answers: np.ndarray, start: np.ndarray, labels: Any) -> None:
        return None

    def evaluate(self, model: Any, feed: Feed, workers: Workers, description: str, brief: bool) -> Evaluation:
        assert isinstance(feed.split.samples, Passages)
        sums = self.comparison(model, passages_of(feed), workers, description)
        metrics = (
            {"exact match": 100 * np.mean(sums["wrong"] == 0)} if "answers" in self.generation.data else {}
        )
        metrics["perplexity"] = _perplexity(sums)
        metrics["divergence"] = sums["divergence"].sum() / max(1, sums["compared"].sum())
        if (general := feed.split.samples.general) and not brief:
            others = self.comparison(model, general, workers, "General text")
            metrics[GENERAL] = 100 * (_perplexity(others) / _perplexity(others, "loss before") - 1)
        # The pick takes the squared change of a stage's answers for its divergence.
        answers = np.sqrt(sums["divergence"].clip(0) / sums["compared"].clip(1))[:, None]
        metrics = {name: float(metrics[name]) for name in (self.metric, *metrics)}
        return Evaluation(metrics, answers, self.quality(sums, None), lower_is_better=self.lower_is_better)


def _perplexity(sums: np.ndarray, loss: str = "loss") -> float:
    """For each of the starting model's tokens, so that it compares across vocabularies."""
    return math.exp(min(_WORST, sums[loss].sum() / sums["tokens"].sum()))
