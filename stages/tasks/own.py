"""A user's `infoprune.Task`, as the pipeline takes a task."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import infoprune
from infoprune.errors import InputError, RunError, users_code
from infoprune.forward.copying import copied
from infoprune.forward.frozen import to_default_layout
from infoprune.forward.inputs import Inputs, example_of, tensors_in
from infoprune.forward.logits import Lent
from infoprune.forward.padding import pooled
from infoprune.forward.whole import answered_by, whole
from infoprune.runs.records import Preprocessing
from infoprune.search.positions import at_positions, salience

from ..console import progress
from ..data.feed import Feed
from ..data.images.preprocessing import fitted
from ..judge.collapse import class_failure
from ..loaders.loader import Walk
from ..training.recipes import PHOTOS, TEXTS, Recipe, recipe_for
from ..workers.group import Workers
from ..workers.seeds import globals_restored, seed_globals
from .evaluation import Evaluation, Forward, answers_of
from .task import Task

_MOST_PARTS = 16
_ANSWERS = 256  # Values that are kept of each output.
# Most of a dense model's map shows background, so its labels and its heads count for more than its maps.
_DENSE = replace(PHOTOS, labels=1, last_map=2, early_maps=2, head_input=0)


def output_error(own: Tensor, wanted: Tensor) -> Tensor:
    """Between two `[positions, channels]`: the squared error as a share of the teacher's variance."""
    weights, squares = salience(wanted), (wanted - wanted.mean(0)).square().mean(1)
    spread = (weights * squares).mean().maximum(0.01 * wanted.square().mean()) + 1e-30
    return (weights * (own - wanted).square().mean(1)).mean() / spread


@dataclass(frozen=True)
class OwnTask(Task):
    given: infoprune.Task  # With its `inputs`.
    original: nn.Module
    is_dense: bool = False
    is_top1: bool = False  # The metric is ours, for batches that came with no Task.
    pool_groups: np.ndarray | None = None
    layout: torch.memory_format = torch.contiguous_format  # The fastest that the user's loss can take.
    # By split: how far the starting model's metric on each part lies from their mean.
    spreads: dict[str, np.ndarray] = field(default_factory=dict)

    entry = Lent

    def __post_init__(self) -> None:
        given = self.given
        vars(self).update(metric=given.name, lower_is_better=given.lower_is_better, in_points=self.is_top1)

    @property
    def recipe(self) -> Recipe:
        sample = next(tensors_in(example := example_of(self.taken)))
        if any(not each.is_floating_point() and each.ndim == 2 for each in tensors_in(example)):
            usual = TEXTS
        elif sample.ndim == 4:
            usual = (
                _DENSE
                if self.is_dense
                else recipe_for(Preprocessing((sample.shape[2], sample.shape[3]), (), ()))
            )
        else:
            usual = recipe_for(self.taken)
        return replace(usual, augment="none")

    def loss(self, output: Any, labels: Any) -> Tensor:
        """Here the output is the whole model, and the labels are the batch."""
        assert self.given.loss
        with users_code("The Task's loss"):
            found = self.given.loss(output, labels)
        loss = sum(found.values()) if isinstance(found, Mapping) else found
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            what = (
                f"has the shape {list(loss.shape)}"
                if isinstance(loss, Tensor)
                else f"is {type(loss).__name__}"
            )
            raise InputError(
                f"The Task's loss must be one number, as a tensor with gradients to the model. It {what}"
                f"{' and no gradients' * (isinstance(loss, Tensor) and not loss.requires_grad)}."
            )
        return loss.float().sum()

    def distillation_loss(self, output: Any, teacher_output: Any, temperature: float) -> Tensor:
        pairs = zip(*(map(at_positions, tensors_in(each)) for each in (output, teacher_output)), strict=True)
        return temperature**2 * torch.stack([output_error(*pair) for pair in pairs]).mean()

    def answers(self, output: Any, mask: Tensor | None) -> Tensor:
        """Each output's values, or for a large one those at positions that are drawn once."""
        rows = [pooled(each, mask).reshape(len(each), -1) for each in tensors_in(output)]
        drawn = (np.random.default_rng(0).integers(each.shape[1], size=_ANSWERS) for each in rows)
        return torch.cat(
            [each[:, at] if each.shape[1] > _ANSWERS else each for each, at in zip(rows, drawn, strict=True)],
            1,
        )

    def quality(self, answers: np.ndarray, labels: Any) -> np.ndarray:
        raise NotImplementedError("The user's metric takes the model itself.")

    def groups(self, labels: Any) -> np.ndarray | None:
        return self.pool_groups

    def failure(self, answers: np.ndarray, start: np.ndarray, labels: Any) -> str | None:
        if constant := super().failure(answers, start, labels):
            return constant
        if len(self.classes) != answers.shape[1]:
            return None
        return class_failure(labels.astype(int), start.argmax(1), answers.argmax(1), self.classes)

    def evaluate(
        self, model: nn.Module | Forward, feed: Feed, workers: Workers, description: str, brief: bool
    ) -> Evaluation:
        """Every worker calls the metric alike, since it may wait for the others. The first one's counts."""
        assert feed.walk
        walk, sign = feed.walk, -1 if self.lower_is_better else 1
        with self.callable(model, feed) as own:
            value, spread = self.measured(own, walk, workers, description), self.spreads[walk.role]
            if not math.isfinite(value):
                raise RunError(
                    f"The Task's metric gives {value} for a pruned model. Make it a number for any."
                )
            if not brief:
                found = sign * self.on_parts(own, walk, len(spread), workers)
                worst = found[np.isfinite(found)].min(initial=sign * value)
                spread = (found := np.where(np.isfinite(found), found, worst)) - found.mean()
        answers = answers_of(model, self, feed, workers, description)
        return Evaluation({self.metric: value}, answers, sign * value + spread, None, self.lower_is_better)

    def with_spreads(self, feeds: dict[str, Feed], workers: Workers) -> "OwnTask":
        """Find the most parts on which the metric is defined. One part may lack a class, for example."""
        spreads = {}
        for role, feed in feeds.items():
            assert feed.walk
            count = min(_MOST_PARTS, len(feed.walk.pieces or feed.walk))
            with self.callable(self.original, feed) as model:
                while not np.isfinite(
                    found := self.on_parts(model, feed.walk, count, workers, count > 3)
                ).all():
                    if (count := count // 2) < 2:
                        raise InputError(
                            f"The Task's metric gives NaN or infinity on half of the {role} batches, so it "
                            "has no interval. Give more samples, or shuffle them once."
                        )
            spreads[role] = (found - found.mean()) * (-1 if self.lower_is_better else 1)
        return replace(self, spreads=spreads)

    def on_parts(
        self, model: nn.Module, walk: Walk, count: int, workers: Workers, may_raise: bool = True
    ) -> np.ndarray:
        def measured(part: Walk) -> float:
            try:
                return self.measured(model, part, workers, "Finding the interval")
            except InputError:
                if may_raise:
                    return math.nan
                raise

        return np.array(list(map(measured, walk.parts(count))))

    def measured(self, model: nn.Module, walk: Walk, workers: Workers, description: str) -> float:
        workers.stop_if_asked()
        with globals_restored(), torch.no_grad(), users_code("The Task's metric"):
            seed_globals(*walk.key)
            found = self.given.metric(model.eval(), _Shown(walk, description))
        try:
            return workers.from_one(0, float(found))
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"The Task's metric must return one number, not {found!r:.80}.") from None

    @contextmanager
    def callable(self, model: nn.Module | Forward, feed: Feed) -> Iterator[nn.Module]:
        """A model of its own for the metric, which may change its mode or move it."""
        if isinstance(model, nn.Module):
            to_default_layout(own := copied(model))
            yield whole(own)
            return

        def run(inputs: Inputs) -> Any:
            taken = feed.preprocessing
            return model.output(fitted(inputs, taken) if isinstance(taken, Preprocessing) else inputs)

        with answered_by(self.original, example_of(self.taken, feed.device), run) as own:
            yield own


@dataclass(frozen=True)
class _Shown:
    """The batches, with a progress bar."""

    walk: Walk
    description: str

    def __len__(self) -> int:
        return len(self.walk)

    def __iter__(self) -> Iterator[Any]:
        with progress(self.description, len(self), "batch") as bar:
            for batch in self.walk:
                yield batch
                bar.update()
