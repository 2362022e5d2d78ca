"""The method's steps, each built from the few things that it uses."""

from dataclasses import replace
from typing import NamedTuple

from torch import nn

from infoprune.backends.clock import Clock
from infoprune.errors import InputError, some
from infoprune.runs.records import Run
from infoprune.structure.branches import Structure

from ..config.settings import Config
from ..data.feed import Feed
from ..language.search import DivergencePricing, LayerScoring, Refitting, RequestSelection
from ..language.speed import RequestSpeed
from ..language.training import TokenTrainer
from ..method import Method
from ..pacing.budget import Budget
from ..steps.climb import Climb
from ..steps.cut import Cutter
from ..steps.measure import Measurement
from ..steps.price import Pricing
from ..steps.quantise import Quantisation
from ..steps.recover import Recovery
from ..steps.score import Scoring
from ..steps.select import Selection
from ..steps.speed import Speed
from ..steps.start import FirstTraining, starting_epochs
from ..steps.target import Target
from ..tasks.evaluation import Baseline
from ..tasks.task import Task
from ..training.outside import OutsideTeacher
from ..training.probes import Probes
from ..training.trainer import Trainer
from ..workers.group import Workers
from .task import for_scoring, with_reference


class _Kinds(NamedTuple):
    scoring: type[Scoring] = Scoring
    pricing: type[Pricing] = Pricing
    selection: type[Selection] = Selection
    cutter: type[Cutter] = Cutter
    trainer: type[Trainer] = Trainer
    speed: type[Speed] = Speed


_LANGUAGE = _Kinds(LayerScoring, DivergencePricing, RequestSelection, Refitting, TokenTrainer, RequestSpeed)


def method_for(
    config: Config,
    run: Run,
    task: Task,
    feeds: dict[str, Feed],
    target: Target,
    clock: Clock,
    structure: Structure,
    teacher: OutsideTeacher | None,
    workers: Workers,
) -> Method:
    original, seed, train, names = (
        clock.original,
        config.run.seed,
        feeds["train"],
        [unit.name for unit in run.units],
    )
    kinds = _LANGUAGE if run.generation else _Kinds()
    held_out: dict[str, Feed] = {
        name: with_reference(feeds[name], original, task, workers)
        for name in ("val", "test")
        if name in feeds
    }
    cutter = kinds.cutter(
        seed, train if run.generation else for_scoring(train, original, task, seed, workers)
    )
    if isinstance(cutter, Refitting):
        cutter = replace(cutter, minutes=config.run.minutes or 0)
    keeps_best = not (run.val_flatters or run.generation)  # A language model has no room for a second copy.
    trainer = kinds.trainer(
        config.training, seed, task, train, held_out["val"], keeps_best, structure, outside=teacher
    )
    _check_spreading(trainer, original, workers.count)
    # A given policy only has to be spread over the stages.
    search = config.search.model_copy(update={"select": "rank"}) if run.policy else config.search

    epochs, shifts = config.training.epochs, config.serving.quantize == "shift"
    epochs = task.recipe.epochs_for(train.count) if epochs is None else epochs
    budget = Budget(epochs, held_back=0.5 * shifts)
    val, probes = held_out["val"], Probes(original, task, train, seed, workers)
    baseline = Baseline(
        teacher.forward if teacher else original, task, teacher.feed_for(val) if teacher else val, workers
    )
    recover = Recovery(trainer, original, baseline, probes, epochs, config.serving.shift_layers)
    calibrates = clock.int8 and not run.generation
    speed = kinds.speed(
        clock, target, Quantisation(seed, task, train, clock.backend, recover) if calibrates else None
    )
    price = kinds.pricing(search, cutter, "crop" in trainer.batches(0).augment)
    if config.serving.quantize == "q4_k_m" and isinstance(price, DivergencePricing):
        price = replace(price, multiple=256)  # llama.cpp keeps other widths in a larger type.
    return Method(
        original,
        clock,
        FirstTraining(trainer, run.origin, starting_epochs(trainer, run.origin)),
        Climb(target, budget, shifts),
        kinds.scoring(search, seed, cutter.feed, names),
        kinds.selection(price, clock, target, names),
        cutter,
        recover,
        Measurement(task, held_out, baseline, speed, config.target.max_drop),
    )


def _check_spreading(trainer: Trainer, model: nn.Module, workers: int) -> None:
    settings = trainer.settings
    if settings.adascale and trainer.batches(0).passes(workers, settings.accumulate) < 2:
        raise InputError(
            "--adascale compares the gradients of several passes. Raise --nproc or --accumulate."
        )
    scalars = [name for name, each in model.named_parameters() if each.ndim == 0]
    if trainer.shards and scalars:
        raise InputError(f"--parallel fsdp cannot shard a parameter with no axis: {some(scalars)}. Use ddp.")
