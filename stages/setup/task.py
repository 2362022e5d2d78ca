"""A run's task, and for one without classes, what stands in for them."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from infoprune.errors import InputError
from infoprune.forward.inputs import Inputs
from infoprune.forward.outputs import select_output
from infoprune.runs.records import EVERY_OUTPUT, Origin, Preprocessing, Run
from infoprune.sources import is_own_code
from infoprune.structure.graph import record_graph

from ..data.feed import Feed
from ..data.splits import Data
from ..model.starting import Start
from ..tasks import TASKS
from ..tasks.evaluation import Forward, answers_of, over_samples
from ..tasks.match import output_of
from ..tasks.task import Task
from ..training.config import TrainingConfig
from ..workers.group import Workers
from ..workers.seeds import Draw, generator
from .samples import in_model_order

_SCORED_SAMPLES = 2000
_TRIED_SAMPLES = 200
_MOST_CLUSTERS = 25  # A round of the default size then has eight samples of each.


class Chosen(NamedTuple):
    name: str
    task: Task
    start: Start  # With the outputs selected that the task reads.
    data: Data  # With the classes in the model's order.


def task_for(
    given: str, start: Start, data: Data, stored: Run | None, is_ordered: bool, example: Inputs
) -> Chosen:
    """`given` is the setting. `is_ordered` says that the user has given the order of the classes."""
    name = data.task or (_usual_task(start, data, example) if given in ("auto", "match") else given)
    kind = TASKS[name]
    part = EVERY_OUTPUT if kind.every_output else start.architecture.main_output
    select_output(start.model, part, kind.gives_logits)
    start = replace(
        start, architecture=replace(start.architecture, main_output=part, gives_logits=kind.gives_logits)
    )
    graph = record_graph(start.model, example)
    outputs = graph.logits_shape[-1]
    if kind.reads == "none":
        data = replace(
            data, classes=(start.classes or list(map(str, range(outputs)))) if kind.gives_logits else []
        )
    elif data.classes and not is_ordered:
        data = in_model_order(data, outputs, start.classes, stored.classes if stored else None)
    task, labels = kind(data.classes, start.preprocessing, graph), data.any_targets
    if (given, name, start.origin) == ("auto", "multilabel", "new head") and labels.sum(1).max() < 2:
        raise InputError(
            "The model gives several labels for a sample, but the data has one each, and others than the "
            "model's. For a new head, pass --task multilabel. To keep its answers, pass --task match."
        )
    return Chosen(name, task.for_labels(labels) if kind.reads == "raw" else task, start, data)


def _usual_task(start: Start, data: Data, example: Inputs) -> str:
    if data.classes or start.output:
        return "classify" if data.classes else f"match-{start.output}"
    graph, source = record_graph(start.model, example), start.architecture.source
    is_unsure = (source is None or is_own_code(source)) and not graph.squashed
    return "match-outputs" if output_of(graph) == "classes" and is_unsure else f"match-{output_of(graph)}"


def check_training(task: Task, given: str, config: TrainingConfig, origin: Origin) -> None:
    """Refuse settings for training that the task has no use for."""
    if config.augment not in ("auto", "none") and not isinstance(task.taken, Preprocessing):
        raise InputError("--augment is for images, and this model takes none. Leave it out.")
    if task.has_loss:
        return
    lead = "The data has no labels, so" if given == "auto" else f"With --task {given}"
    lead = lead if task.reads == "none" else "For an embedder, or with unjudged training queries,"
    if origin == "new head" or (origin == "scratch" and config.train_epochs != 0):
        raise InputError(
            f"{lead} the model keeps its answers, and must be trained already. Give --weights, or "
            "--train-epochs 0 if it loads its own. To train it, give class folders or a table of labels."
        )
    for flag, is_given in {"--train-epochs": config.train_epochs, "--no-distill": not config.distill}.items():
        if is_given:
            raise InputError(f"{lead} there is only the starting model to learn from. Leave out {flag}.")


def check_fit(feed: Feed, model: nn.Module, task: Task, seed: int, workers: Workers) -> None:
    """Show the task what a trained model makes of a few training samples, if it asks."""
    if type(task).check_fit is not Task.check_fit and task.has_loss:
        chosen = generator(seed, Draw.PROBES).permutation(len(feed))[:_TRIED_SAMPLES]
        forward = Forward.of_model(model, feed.example())
        task.check_fit(over_samples(forward, feed, chosen, workers, "Trying the model"), feed.targets[chosen])


def with_reference(feed: Feed, model: nn.Module, task: Task, workers: Workers) -> Feed:
    """Held-out samples, labelled by `model` if the task reads no labels."""
    if task.reads != "none":
        return feed
    answers = answers_of(model, task, feed, workers, "The starting model's answers")
    return replace(feed, split=replace(feed.split, targets=task.labels_from(answers, feed.targets)))


def for_scoring(feed: Feed, model: nn.Module, task: Task, seed: int, workers: Workers) -> Feed:
    """Training samples with the estimators' classes: the task's, the model's, or clusters of outputs."""
    groups = task.groups(feed.targets)
    if groups is not None and (task.reads == "classes" or (np.bincount(groups) >= 2).sum() >= 2):
        return replace(feed, split=replace(feed.split, labels=groups))
    chosen = np.sort(generator(seed, Draw.CLUSTERS).permutation(len(feed))[:_SCORED_SAMPLES])
    rows = over_samples(Forward.of_model(model, feed.example()).rows(), feed, chosen, workers, "Labelling")
    labels = rows.argmax(1)
    if task.matches != "classes" or (np.bincount(labels) >= 2).sum() < 2:
        labels = workers.on_first(partial(_clusters, rows, task.gives(task.taken) == "embedding", seed))
    if (np.bincount(labels) >= 2).sum() < 2:
        raise InputError("Scoring needs samples that the model tells apart. Give more, or more varied ones.")
    return replace(feed, split=replace(feed.split.subset(chosen), labels=labels))


def _clusters(rows: np.ndarray, by_direction: bool, seed: int) -> np.ndarray:
    from sklearn.cluster import KMeans

    rows = torch.nn.functional.normalize(torch.from_numpy(rows), dim=1).numpy() if by_direction else rows
    count = min(_MOST_CLUSTERS, len(np.unique(rows, axis=0)), max(2, math.isqrt(len(rows) // 2)))
    state = int(generator(seed, Draw.CLUSTERS, 1).integers(2**32))
    return KMeans(count, n_init=3, random_state=state).fit_predict(rows).astype(np.int64)
