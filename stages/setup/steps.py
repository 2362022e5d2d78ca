"""The method's steps, each built from the few things that it uses."""

from torch import nn

from infoprune.errors import InputError, some
from infoprune.moves.depth import Depth
from infoprune.moves.size import SMALLEST_PHOTO
from infoprune.saved.records import Run

from ..config.settings import Config
from ..data.feed import Feed
from ..method import Method
from ..steps.cutting import Cutter
from ..steps.measurement import Measurement
from ..steps.quantisation import Quantisation
from ..steps.recovery import Recovery, Shifting, starting_epochs
from ..steps.scoring import Scoring
from ..steps.search import Search
from ..steps.selection import Selection
from ..steps.target import CostTarget, Target, UnitTarget
from ..tasks import Task
from ..training.recipe import default_epochs
from ..training.step import cpu_has_bf16
from ..training.trainer import Trainer
from ..workers.group import Workers
from .task import for_scoring, with_reference


def method_for(
    config: Config,
    run: Run,
    task: Task,
    feeds: dict[str, Feed],
    target: Target,
    depth: Depth,
    workers: Workers,
) -> Method:
    original, structure, names = depth.model, depth.structure, [unit.name for unit in run.units]
    train = feeds["train"]
    held_out: dict[str, Feed] = {
        name: with_reference(feeds[name], original, task, workers)
        for name in ("val", "test")
        if name in feeds
    }
    scored, texts = for_scoring(train, original, run.matches, config.seed, workers), run.noun == "texts"
    # A run that began in format 1 goes on as it began.
    photos = min(train.image_size or (0,)) >= SMALLEST_PHOTO and run.first_format > 1
    if (photos or texts) and config.precision == "auto" and train.device.type == "cpu" and cpu_has_bf16():
        config = config.model_copy(update={"precision": "bf16"})  # On small images it gains little.
    trainer = Trainer(
        config, config.seed, task, train, held_out["val"], not run.val_flatters, structure, photos
    )
    _check_spreading(trainer, original, workers.count)
    cutter = Cutter(config.seed, scored)
    if isinstance(target, UnitTarget):
        # A given policy only has to be spread over the stages.
        choosing = config.model_copy(update={"select": "rank"}) if config.policy else config
        select: Selection | Search = Selection(choosing, config.seed, scored, names, target)
    else:
        assert isinstance(target, CostTarget)
        select = Search(config, config.seed, cutter, names, target)
    epochs, shifting = default_epochs(len(train), texts) if config.epochs is None else config.epochs, None
    if config.quantize == "shift":
        epochs /= 2 if target.stages else 1
        shifting = Shifting(epochs, config.shift_layers)
    recovery = Recovery(
        trainer,
        original,
        structure,
        run.origin,
        target,
        starting_epochs(trainer, run.origin),
        epochs,
        shifting,
    )
    int8 = (
        Quantisation(config.seed, task, train, recovery, run.matches) if config.quantize == "int8" else None
    )
    return Method(
        original,
        train.example(),
        target,
        Scoring(config, config.seed, scored, names),
        select,
        cutter,
        recovery,
        Measurement(task, held_out, target, config.max_drop, config.mixes_moves, int8, shifting is not None),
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
