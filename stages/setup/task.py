"""A run's task, and for one without labels, the starting model's answers in their place."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from infoprune.errors import InputError
from infoprune.forward.frozen import Frozen
from infoprune.forward.inputs import Inputs
from infoprune.forward.tokens import MASK, mask_of, pooled
from infoprune.saved.records import Origin, Output, Preprocessing, Signature
from infoprune.structure.graph import record_graph

from ..config.settings import Config
from ..console import warn
from ..data.feed import Feed
from ..tasks import TASKS, Task
from ..tasks.evaluation import Pace, answers_of, over_samples
from ..tasks.match import Match, MatchTokens
from ..workers.group import Workers
from ..workers.seeds import Draw, generator

_SCORED_SAMPLES = 2000
_MOST_CLUSTERS = 25  # A round of the default size then has eight samples of each.
_SMALL_DROP = 5


def make_task(matches: Output | None, classes: list[str], taken: Preprocessing | Signature) -> Task:
    if matches == "tokens" and isinstance(taken, Signature):
        lengths = (each.shape[0] for each in taken.tensors if each.name == MASK)
        return MatchTokens(classes, taken.max_length or next(lengths, 0))
    return TASKS[f"match {matches}" if matches else "classify"](classes)


def check_matching(config: Config, origin: Origin, matches: Output) -> None:
    lead = "With --task match" if config.task == "match" else "The data has no labels, so"
    if origin == "new head" or (origin == "scratch" and config.train_epochs != 0):
        raise InputError(
            f"{lead} the model keeps its answers, and must be trained already. Give --weights, or "
            "--train-epochs 0 if it loads its own. To train it, give class folders or a table of labels."
        )
    for flag, is_given in {"--train-epochs": config.train_epochs, "--no-distill": not config.distill}.items():
        if is_given:
            raise InputError(f"{lead} there is only the starting model to learn from. Leave out {flag}.")
    if matches == "embedding" and config.max_drop is not None and config.max_drop < _SMALL_DROP:
        warn(
            f"--max-drop lets only {config.max_drop:g}% of the nearest neighbours change, "
            "and rounding alone can change more. Consider a higher one, or a target such as --speedup 2."
        )


def with_reference(feed: Feed, model: nn.Module, task: Task, workers: Workers) -> Feed:
    """Held-out samples, labelled by `model` if the task has no labels of its own."""
    if not isinstance(task, Match):
        return feed
    answers = answers_of(model, task, feed, workers, "The starting model's answers")
    return replace(feed, split=replace(feed.split, labels=task.reference(answers)))


def for_scoring(feed: Feed, model: nn.Module, matches: Output | None, seed: int, workers: Workers) -> Feed:
    """Training samples with the labels that the estimators take: the model's class, or else a cluster."""
    if not matches:
        return feed
    chosen = np.sort(generator(seed, Draw.CLUSTERS).permutation(len(feed))[:_SCORED_SAMPLES])
    frozen = Frozen(model, record_graph(model, feed.example()), feed.example())

    def output(inputs: Inputs) -> Tensor:
        return pooled(frozen.logits(inputs), mask_of(inputs))

    rows = over_samples(output, Pace(frozen.chunk, frozen.layout), feed, chosen, workers, "Labelling")
    labels = rows.argmax(1)
    if matches != "classes" or (np.bincount(labels) >= 2).sum() < 2:
        labels = workers.on_first(partial(_clusters, rows, matches == "embedding", seed))
    if (np.bincount(labels) >= 2).sum() < 2:
        raise InputError("Scoring needs samples that the model tells apart. Give more, or more varied ones.")
    return replace(feed, split=replace(feed.split.subset(chosen), labels=labels))


def _clusters(rows: np.ndarray, by_direction: bool, seed: int) -> np.ndarray:
    from sklearn.cluster import KMeans

    rows = torch.nn.functional.normalize(torch.from_numpy(rows), dim=1).numpy() if by_direction else rows
    count = min(_MOST_CLUSTERS, len(np.unique(rows, axis=0)), max(2, math.isqrt(len(rows) // 2)))
    state = int(generator(seed, Draw.CLUSTERS, 1).integers(2**32))
    return KMeans(count, n_init=3, random_state=state).fit_predict(rows).astype(np.int64)
