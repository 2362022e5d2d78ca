"""Putting a run together: its record, its folder, and the method's steps."""

import json
import platform
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import nn

import infoprune
from infoprune.errors import InputError, some
from infoprune.moves.depth import Depth
from infoprune.saved.files import checksum
from infoprune.saved.migrations import FORMAT_VERSION
from infoprune.saved.records import Output, Run, UnitRecord
from infoprune.saved.tokenizers import tokenizer_files
from infoprune.sources.weights import fingerprint
from infoprune.units import Unit, units_of

from ..config.forms import as_record, default_folder
from ..config.settings import IN_MEMORY, Config
from ..console import say
from ..data.classes import in_class_order, matched_to_model
from ..data.feed import Feed, open_feeds
from ..data.reading import data_home, read_data, with_validation
from ..data.splits import Data
from ..method import Method
from ..steps.cutting import Cutter
from ..steps.measurement import Measurement
from ..steps.quantisation import Quantisation
from ..steps.recovery import Recovery, Shifting, starting_epochs
from ..steps.scoring import Scoring
from ..steps.search import Search
from ..steps.selection import Selection
from ..steps.target import CostTarget, Target, UnitTarget
from ..store.continuity import check_contents, stored_run
from ..store.folder import RunFolder
from ..tasks import Task
from ..tasks.match import output_of
from ..training.recipe import default_epochs
from ..training.step import cpu_has_bf16
from ..training.trainer import Trainer
from ..workers.group import Workers
from .model import Start, kept_start, source_is_gone, starting_model, takes_texts
from .target import make_target, read_policy
from .task import check_matching, for_scoring, make_task, with_reference

_SMALLEST_PHOTO = 64


def assemble(config: Config, objects: dict[str, Any], workers: Workers) -> tuple[RunFolder, Run, Method]:
    """`objects` holds an `nn.Module` under `model`, and `Dataset`s under `data`, `val` and `test`."""
    for name in ("model", "data", "val", "test"):
        if getattr(config, name) == IN_MEMORY and name not in objects:
            raise InputError(
                f"This run's {name} was passed from Python. Call infoprune.stages.run again to continue."
            )
    if config.weights and not config.data:
        raise InputError("--weights needs --data: the samples that the model is for.")
    # An object has no name to find its run by, so that folder is named from the content, below.
    folder = RunFolder(config.out or default_folder(config)) if config.out or not objects else None
    stored = workers.on_first(lambda: stored_run(folder, config) if folder else None)

    first_format = stored.first_format if stored else FORMAT_VERSION
    texts = stored.noun == "texts" if stored else takes_texts(config.model)
    data = read_data(config, objects, first_format=first_format, texts=texts)
    if "train" not in data.splits:
        raise InputError(
            f"{config.data} has no training {'texts' if texts else 'images'} beside its other splits."
        )
    kept = folder if stored and folder and source_is_gone(config) and folder.results() else None
    module = objects.get("model")
    start = kept_start(kept, config, module) if kept else starting_model(config, data, module, stored)
    start, data = start.with_tokens(data)
    frozen = [name for name, each in start.model.named_parameters() if not each.requires_grad]
    model = start.model.requires_grad_().to(workers.device)
    depth = Depth(model, start.example(workers.device))
    shape = depth.structure.graph.logits_shape
    matches = None if data.classes else start.output or output_of(depth.structure.graph)
    if matches:
        check_matching(config, start.origin, matches)
        numbers = [] if matches == "embedding" else [str(number) for number in range(shape[-1])]
        data = replace(data, classes=start.classes or numbers)
    elif not config.classes:
        data = _in_model_order(data, shape[-1], start, stored)
    data = with_validation(data, config.val_share, config.seed)
    task = make_task(matches, data.classes, start.preprocessing)
    task.check(shape, data.splits["train"].labels)
    units = units_of(depth)
    if start.origin == "new head" and (head := depth.structure.graph.head):
        # Zeros keep random values out of the fingerprint. Before the check, they would hide any fault.
        for parameter in start.model.get_submodule(head).parameters():
            nn.init.zeros_(parameter)
    policy = _policy(config.policy, stored, len(units)) if config.policy and units else None
    target = make_target(config, units, depth, policy)

    run = _record(config, workers, start, data, units, policy, first_format, matches)
    if stored and kept:
        run.fingerprints["weights"] = stored.fingerprints["weights"]
        run = replace(run, origin=stored.origin, val_flatters=stored.val_flatters)
    found = folder or RunFolder(default_folder(config, json.dumps(run.fingerprints)))
    workers.on_first(lambda: check_contents(found, config, run))
    feeds = open_feeds(
        data.splits, run.preprocessing, data_home(config), workers.device, config.loader_workers
    )
    if frozen and not stored:
        say(
            f"Frozen parameters are retrained too, since a cut changes what every layer sees: {some(frozen)}."
        )
    method = _method(config, run, task, feeds, target, depth, workers)
    return found, run, replace(method, kept_files=tokenizer_files(start.tokenizer) if texts else {})


def _in_model_order(data: Data, outputs: int, start: Start, stored: Run | None) -> Data:
    if stored and stored.first_format == 1 and set(data.classes) <= set(stored.classes):
        return in_class_order(data, stored.classes, "the run")  # Format 1 matched fewer names.
    return matched_to_model(data, outputs, None if stored and stored.first_format == 1 else start.classes)


def _method(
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
    photos = min(train.image_size or (0,)) >= _SMALLEST_PHOTO and run.first_format > 1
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


def _policy(path: str, stored: Run | None, count: int) -> list[int] | None:
    if stored and stored.config["policy"] == path and not Path(path).exists():
        return stored.policy
    return read_policy(Path(path), count)


def _record(
    config: Config,
    workers: Workers,
    start: Start,
    data: Data,
    units: list[Unit],
    policy: list[int] | None,
    first_format: int,
    matches: Output | None,
) -> Run:
    state = start.model.state_dict()
    # Random initial weights differ between torch builds, and are not the user's input.
    random = start.origin == "scratch" and config.train_epochs != 0
    layout = checksum(str([(key, tuple(value.shape)) for key, value in state.items()]).encode())
    fingerprints = {name: split.fingerprint() for name, split in data.splits.items()}
    device = workers.device
    packages = {type(module).__module__.partition(".")[0] for module in start.model.modules()}
    libraries = sorted(packages & {"timm", "transformers"})
    return Run(
        format_version=FORMAT_VERSION,
        first_format=first_format,
        config=as_record(config),
        versions={"infoprune": infoprune.__version__}
        | {name: version(name) for name in ("torch", "torchvision", "numpy", *libraries)},
        environment={
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
            "bf16": "yes" if cpu_has_bf16() else "no",
            "workers": workers.count,
            "threads": torch.get_num_threads(),
        },
        fingerprints=fingerprints | {"weights": layout if random else fingerprint(state)},
        images={name: len(split) for name, split in data.splits.items()},
        classes=data.classes,
        preprocessing=start.preprocessing,
        architecture=start.architecture,
        origin=start.origin,
        val_flatters=data.val_is_cut and start.origin != "new head" and not random and not matches,
        policy=policy,
        units=[UnitRecord(**asdict(unit)) for unit in units],
        matches=matches,
    )
