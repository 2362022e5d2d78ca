"""Setting up a run on the user's own batches."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import infoprune
from infoprune.errors import InputError, users_code
from infoprune.forward.inputs import Inputs, call, cloned, example_of, set_free_axes, tensors_in
from infoprune.forward.logits import Logits
from infoprune.forward.modes import measuring
from infoprune.forward.outputs import flat_outputs, select_output
from infoprune.forward.padding import MASK
from infoprune.forward.whole import dense_inputs
from infoprune.runs.loading import workable
from infoprune.runs.records import EVERY_OUTPUT, OWN_TASK, Architecture, Preprocessing, Run, Signature
from infoprune.search.positions import at_positions, clusters
from infoprune.sources.hugging_face import without_hub_kernels
from infoprune.structure.dense import Trace, form_of, keep_dense_part
from infoprune.structure.graph import record_graph

from ..config.settings import Config
from ..data.feed import Feed, open_feeds
from ..data.reading import data_home
from ..data.splits import Data
from ..loaders.batch import is_stacked, samples_in, usual_inputs
from ..loaders.loader import loader_for
from ..loaders.plain import SPLITS, top1
from ..loaders.pool import pooled_split, signature_of
from ..loaders.scan import Scan
from ..loaders.splitting import first_walk, scanned
from ..model.starting import Start
from ..tasks.evaluation import answers_of
from ..tasks.own import OwnTask
from ..tasks.task import Task
from ..training.config import USUAL_BATCH_SIZE
from ..training.outside import OutsideTeacher
from ..workers.group import Workers
from ..workers.seeds import Draw, generator
from .own_checks import check_settings, with_loss_tried
from .samples import Prepared

_SAME_METRIC = 5e-3  # Relative. Another machine may round a few close calls the other way.


class Setup(NamedTuple):
    name: str  # The task's.
    task: Task
    start: Start
    samples: Prepared
    fingerprints: dict[str, str]  # Of what else the run rests on.
    teacher: OutsideTeacher | None = None


def own_setup(config: Config, objects: dict[str, Any], stored: Run | None, workers: Workers) -> Setup:
    given, seed, device = objects["task"], config.run.seed, workers.device
    check_settings(config, objects)
    model = without_hub_kernels(workable(objects["model"], None, copy=True)).to(device)
    given = replace(given, inputs=partial(_inputs, given.inputs or partial(usual_inputs, objects["model"])))
    loaders = {
        role: loader_for(_batched(objects[name], role, config.training.batch_size or USUAL_BATCH_SIZE), role)
        for role, name in SPLITS.items()
        if name in objects
    }
    if (batch := next(iter(first_walk(loaders["train"], "train", seed, workers)), None)) is None:
        raise InputError("The train data gives no batches.")
    architecture = _as_pruned(model, given.inputs(batch), config.source.main_output)

    def samples_of(batch: Any) -> list[Inputs]:
        return [dense_inputs(model, each) for each in samples_in(given.inputs(batch))]

    scans, copies = scanned(loaders, samples_of, config.dataset, seed, workers)
    signature = _with_padding(signature_of(list(scans.values())), model, list(scans.values()))
    set_free_axes(model, signature)
    taken = _as_images(signature) if not architecture.whole_inputs else signature
    splits = {role: pooled_split(each.pool, signature, each.fingerprint) for role, each in scans.items()}
    feeds = open_feeds(splits, taken, data_home(config.dataset), device, 0)
    feeds = {role: replace(feed, walk=scans[role].walk) for role, feed in feeds.items()}

    task = _task(given, model, taken, feeds["train"], seed, workers)
    with task.callable(model, feeds["val"]) as own:
        metric = task.measured(own, scans["val"].walk, workers, f"The starting model's {given.name}")
    if not math.isfinite(metric):
        raise InputError(f"The Task's metric gives {metric} for the starting model, on the validation data.")
    task, loss = with_loss_tried(task, next(iter(scans["train"].walk)), seed)
    if stored and not math.isclose(
        before := float(stored.fingerprints.get("metric", "nan")), metric, rel_tol=_SAME_METRIC
    ):
        raise InputError(
            f"This run's metric gave {before:.4g} for the starting model, and now gives {metric:.4g}. "
            "Give the Task that it began with, or choose another out=."
        )
    task = task.with_spreads({role: each for role, each in feeds.items() if role != "train"}, workers)
    data = Data(task.classes, splits, val_is_cut="val" not in loaders)
    # What they give for the starting model tells the user's functions apart.
    fingerprints = {"metric": f"{metric:.4g}", "loss": f"{loss:.3g}"}
    return Setup(
        OWN_TASK,
        task,
        Start(model, "trained", architecture, taken),
        Prepared(data, feeds, copies),
        fingerprints,
    )


def _inputs(function: Any, batch: Any) -> Any:
    with users_code("The Task's inputs"):
        inputs = function(batch)
    return dict(inputs) if hasattr(inputs, "keys") else inputs


def _batched(given: Any, role: str, size: int) -> Any:
    is_samples = isinstance(given, Dataset) and not isinstance(given, IterableDataset)
    return DataLoader(given, size, shuffle=role == "train") if is_samples else given


def _as_pruned(model: nn.Module, inputs: Any, main: str | None) -> Architecture:
    """Select the model's outputs, or make it its dense part, and return what `load` needs to do the same."""
    sample, form = samples_in(inputs)[0], None
    with measuring(model), users_code("Calling the model on a batch's inputs (see the Task's inputs=)"):
        trace, outputs = Trace(model, sample), flat_outputs(call(model, cloned(inputs)))
    count, one = len(samples_in(inputs)), flat_outputs(trace.output)
    names = [name for name, each in outputs.items() if len(each) == count and len(one.get(name, ())) == 1]
    if is_stacked(inputs) and names and not trace.ends_by_value:
        part = main or (None if isinstance(trace.output, Tensor) else ",".join(names))
    else:
        keep_dense_part(model, form := form_of(sample))
        part = EVERY_OUTPUT
        if main:
            raise InputError("Every output of this model's dense part counts. Leave out main_output.")
    select_output(model, part, False)
    return Architecture(None, None, 0, None, main_output=part, gives_logits=False, whole_inputs=form)


def _with_padding(signature: Signature, model: nn.Module, scans: list[Scan]) -> Signature:
    """Tokens can be batched by length, unless an output has one number for each, like a row of classes."""
    tensors = {each.name: each for each in signature.tensors}
    is_tokens = MASK in tensors and all(each.free == (1,) for each in tensors.values())
    if not (is_tokens and all(each.is_padded_right for each in scans)):
        return signature
    with measuring(model):
        other = [replace(each, shape=each.other_shape) for each in signature.tensors]
        usual, short = (
            [
                each.shape
                for each in tensors_in(Logits(model, False)(example_of(taken, scans[0].walk.device)))
                if each.ndim == 2
            ]
            for taken in (signature, replace(signature, tensors=tuple(other)))
        )
    length = max(4, round(np.mean([int(each.inputs[MASK].ne(0).sum()) for each in scans[0].pool])))
    timed = (replace(each, shape=(length, *each.shape[1:])) for each in signature.tensors)
    return replace(signature, tensors=tuple(timed), padded=usual == short)


def _as_images(signature: Signature) -> Preprocessing | Signature:
    """One image of a fixed size can be shrunk."""
    (first, *others), shape = signature.tensors, signature.tensors[0].shape
    if others or signature.by_name or first.free or len(shape) != 3 or first.dtype != "float32":
        return signature
    return Preprocessing((shape[1], shape[2]), (0.0,) * shape[0], (1.0,) * shape[0])


def _task(
    given: infoprune.Task,
    model: nn.Module,
    taken: Preprocessing | Signature,
    train: Feed,
    seed: int,
    workers: Workers,
) -> OwnTask:
    """With the classes that the estimators take: the batches' own, or clusters of the model's outputs."""
    graph, pair = record_graph(model, train.example()), train.batch(np.arange(len(train))[:2])[0]
    with measuring(model):
        outputs = list(tensors_in(Logits(model, False)(cloned(pair))))
    is_dense = any(len(at_positions(each)) > len(each) for each in outputs)
    task = OwnTask([], taken, graph, given, model, is_dense)
    labels = np.array([-1 if each is None else each for each in train.targets])
    has_classes = (
        len(outputs) == 1 and not is_dense and 0 <= labels.min() < labels.max() < outputs[0].shape[1]
    )
    if has_classes and graph.head and (np.bincount(labels) >= 2).sum() > 1:
        task = replace(task, classes=list(map(str, range(outputs[0].shape[1]))))
    else:
        rows = answers_of(model, task, train, workers, "Labelling")
        rows /= rows.std(0).clip(min=0.1 * np.median(rows.std(0)) + 1e-12)
        labels = clusters(rows, generator(seed, Draw.CLUSTERS))
    if (np.bincount(labels) >= 2).sum() < 2:
        raise InputError("Scoring needs samples that the model tells apart. Give more, or more varied ones.")
    return replace(task, pool_groups=labels, is_top1=given.metric is top1)
