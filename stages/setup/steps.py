"""The method's steps, each built from the few things that it uses."""

from torch import nn

from infoprune.backends.clock import Clock
from infoprune.errors import InputError, some
from infoprune.runs.records import Run
from infoprune.structure.branches import Structure

from ..config.settings import Config
from ..data.feed import Feed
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
from ..training.probes import Probes
from ..training.trainer import Trainer
from ..workers.group import Workers
from .task import for_scoring, with_reference


def method_for(
    config: Config,
    run: Run,
    task: Task,
    feeds: dict[str, Feed],
    target: Target,
    clock: Clock,
    structure: Structure,
    workers: Workers,
) -> Method:
    original, seed, train, names = (
        clock.original,
        config.run.seed,
        feeds["train"],
        [unit.name for unit in run.units],
    )
    held_out: dict[str, Feed] = {
        name: with_reference(feeds[name], original, task, workers)
        for name in ("val", "test")
        if name in feeds
    }
    cutter = Cutter(seed, for_scoring(train, original, task, seed, workers))
    trainer = Trainer(config.training, seed, task, train, held_out["val"], not run.val_flatters, structure)
    _check_spreading(trainer, original, workers.count)
    # A given policy only has to be spread over the stages.
    search = config.search.model_copy(update={"select": "rank"}) if run.policy else config.search

    epochs, shifts = config.training.epochs, config.serving.quantize == "shift"
    epochs = task.recipe.epochs_for(train.count) if epochs is None else epochs
    budget = Budget(epochs, held_back=0.5 * shifts)
    baseline, probes = (
        Baseline(original, task, held_out["val"], workers),
        Probes(original, task, train, seed, workers),
    )
    recover = Recovery(trainer, original, baseline, probes, epochs, config.serving.shift_layers)
    speed = Speed(
        clock, target, Quantisation(seed, task, train, clock.backend, recover) if clock.int8 else None
    )
    return Method(
        original,
        clock,
        FirstTraining(trainer, run.origin, starting_epochs(trainer, run.origin)),
        Climb(target, budget, shifts),
        Scoring(search, seed, cutter.feed, names),
        Selection(Pricing(search, cutter, "crop" in trainer.batches(0).augment), clock, target, names),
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
