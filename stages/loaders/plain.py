"""Loaders that come with no Task."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, default_collate

import infoprune
from infoprune.errors import InputError
from infoprune.forward.inputs import call
from infoprune.forward.outputs import main_output

from .batch import class_labels, usual_inputs
from .loader import Indexed, is_indexed

SPLITS = {"train": "data", "val": "val", "test": "test"}  # Each with its argument.


def without_plain_loaders(objects: dict[str, Any], task: str) -> dict[str, Any]:
    """Without a Task, loaders that only stack a Dataset's items give way to it. Others must classify."""
    given = {name: objects[name] for name in SPLITS.values() if name in objects}
    loaders = {
        name: each
        for name, each in given.items()
        if not hasattr(each, "__getitem__") or isinstance(each, IterableDataset)
    }
    if "task" in objects or not any(isinstance(each, Iterable) for each in loaders.values()):
        return objects
    if all(
        is_indexed(each) and each.batch_size and each.collate_fn is default_collate
        for each in loaders.values()
    ):
        return objects | {name: _dataset_of(each) for name, each in loaders.items()}
    if task not in ("auto", "classify"):
        raise InputError(
            f"task={task!r} reads files or a Dataset. For these batches, give an infoprune.Task."
        )
    return objects | {"task": infoprune.Task(top1, _cross_entropy, name="top-1")}


def _dataset_of(loader: DataLoader) -> Dataset:
    """A sampler that takes a fixed part of the Dataset is a way to split it."""
    dataset: Any = loader.dataset
    taken = [sorted(each for entry in Indexed(loader).plan((seed, 0)) for each in entry) for seed in (0, 1)]
    is_part = taken[0] == taken[1] and len(taken[0]) < len(dataset)
    listed = getattr(loader.sampler, "indices", taken[0] if is_part else None)
    return dataset if listed is None else Subset(dataset, sorted(map(int, listed)))


def _logits_and_labels(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    labels, output, logits = class_labels(batch), call(model, usual_inputs(model, batch)), None
    with suppress(InputError):
        logits = main_output(output)
    if labels is None or logits is None or logits.shape[:-1] != labels.shape or logits.shape[-1] < 2:
        raise InputError(
            "Without a Task, a batch must have a class number for each sample, and the model a logit for "
            "each class. Say how this model is judged: task=infoprune.Task(metric, loss)."
        )
    return logits, labels.long()


def top1(model: nn.Module, batches: Iterable[Any]) -> float:
    right = [
        logits.argmax(1) == labels for logits, labels in map(partial(_logits_and_labels, model), batches)
    ]
    return 100 * float(torch.cat(right).double().mean())


def _cross_entropy(model: nn.Module, batch: Any) -> Tensor:
    return functional.cross_entropy(*_logits_and_labels(model, batch))
