"""Putting a run together: its record, its folder, and the method's steps."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from infoprune.errors import InputError, some
from infoprune.moves import moves_for
from infoprune.runs.reader import RunFiles
from infoprune.runs.records import GENERATE, OWN_TASK, Run
from infoprune.sources.hugging_face import without_hub_kernels
from infoprune.structure.graph import check_main_output
from infoprune.units import units_of

from ..config.fields import IN_MEMORY
from ..config.forms import default_folder
from ..config.settings import Config
from ..console import say
from ..data.reading import data_home, read_data
from ..data.splits import Data
from ..language.setup import language_setup, with_written_text
from ..loaders.plain import without_plain_loaders
from ..method import Method
from ..model.starting import (
    Start,
    kept_start,
    model_gives,
    source_is_gone,
    starting_model,
    takes_texts,
    writes_text,
)
from ..store.continuity import as_begun, check_contents, stored_run
from ..store.folder import RunFolder
from ..tasks.own import OwnTask
from ..workers.group import Workers
from ..workers.seeds import Draw, seed_globals
from .own import Setup, own_setup
from .own_checks import check_file_serves
from .reach import check_kind, clock_for, make_target, read_policy
from .record import record_of
from .samples import prepared
from .steps import method_for
from .task import Chosen, check_fit, check_training, task_for
from .teacher import NEEDS_LABELS, taught_setup, teacher_files


class Assembled(NamedTuple):
    config: Config
    folder: RunFolder
    run: Run
    method: Method


def assemble(config: Config, objects: dict[str, Any], workers: Workers) -> Assembled:
    """`objects` holds an `nn.Module` under `model`, and `Dataset`s under `data`, `val` and `test`."""
    for name in ("model", "data", "val", "test"):
        if config.flat()[name] == IN_MEMORY and name not in objects:
            raise InputError(
                f"This run's {name} was passed from Python. Call infoprune.stages.run again to continue."
            )
    if config.source.weights and not config.dataset.data:
        raise InputError("--weights needs --data: the samples that the model is for.")
    # An object has no name to find its run by, so that folder is named from the content, below.
    folder = RunFolder(config.run.out or default_folder(config)) if config.run.out or not objects else None
    stored = workers.on_first(lambda: stored_run(folder, config) if folder else None)
    config = as_begun(config, stored) if stored else config
    kept = folder if stored and folder and source_is_gone(config.source) and folder.results() else None
    objects = without_plain_loaders(objects, config.run.task)
    if stored and stored.task == OWN_TASK and "task" not in objects:
        raise InputError(
            f"The run in {config.run.out} has your own Task. Give it again, or choose another out=."
        )
    is_language = config.run.task == GENERATE or writes_text(config.source.model, stored)
    if is_language and objects:
        raise InputError("A language model takes its name as hf:NAME and its texts as paths, and no Task.")
    check_kind(config, is_language)
    if config.source.teacher and (is_language or "task" in objects):
        raise InputError(NEEDS_LABELS)
    if "task" in objects:
        setup = own_setup(config, objects, stored, workers)
    elif is_language:
        setup = language_setup(config, stored, kept, workers)
    else:
        teaching = teacher_files(given, folder, stored) if (given := config.source.teacher) else None
        setup = _usual_setup(config, objects, stored, kept, teaching, workers)
    name, task, start, samples, fingerprints, teacher = setup
    frozen = [name for name, each in start.model.named_parameters() if not each.requires_grad]
    model, example = start.model.requires_grad_(), start.example(workers.device)
    depth = moves_for(model)["depth"](model, example)
    units = units_of(depth)
    if start.origin == "new head" and task.graph.head:
        # Zeros keep random values out of the fingerprint. Before the checks, they would hide any fault.
        for parameter in model.get_submodule(task.graph.head).parameters():
            nn.init.zeros_(parameter)
    policy = _policy(config.target.policy, stored, len(units)) if config.target.policy and units else None
    clock = clock_for(config.serving, model, example, start.preprocessing)
    clock = clock.with_teacher(teacher.model, teacher.example) if teacher else clock
    target = make_target(config, units, task.graph, policy, clock)
    run = record_of(config, workers, start, samples, units, policy, name, task, clock)
    run.fingerprints.update(fingerprints)
    if teacher and teacher.run.val_flatters:
        run = replace(run, val_flatters=True)
    if isinstance(task, OwnTask) and clock.int8:
        check_file_serves(task, clock, samples.feeds["val"], workers)
    if stored and kept:
        run.fingerprints["weights"] = stored.fingerprints["weights"]
        run = replace(run, origin=stored.origin, val_flatters=stored.val_flatters)
    found = folder or RunFolder(default_folder(config, json.dumps(run.fingerprints)))
    begun = None if folder else workers.on_first(lambda: stored_run(found, config))
    if begun and as_begun(config, begun) != config:
        return assemble(config.changed(out=str(found.path)), objects, workers)
    workers.on_first(lambda: check_contents(found, config, run))
    if frozen and not stored:
        say(
            f"Frozen parameters are retrained too, since a cut changes what every layer sees: {some(frozen)}."
        )
    feeds = with_written_text(config, run, model, samples.feeds, workers) if is_language else samples.feeds
    method = method_for(config, run, task, feeds, target, clock, depth.structure, teacher, workers)
    return Assembled(config, found, run, replace(method, kept_files=start.kept_files()))


def _usual_setup(
    config: Config,
    objects: dict[str, Any],
    stored: Run | None,
    kept: RunFolder | None,
    teacher: RunFiles | None,
    workers: Workers,
) -> Setup:
    start, data = _model_and_data(config, objects, stored, kept)
    without_hub_kernels(start.model).to(workers.device)
    name, task, start, data = task_for(
        config.run.task, start, data, stored, bool(config.dataset.classes), start.example(workers.device)
    )
    check_training(task, config.run.task, config.training, start.origin)
    if not stored:
        check_main_output(task.graph)
    if teacher:
        setup = taught_setup(teacher, config.dataset, Chosen(name, task, start, data), workers.device)
    else:
        samples = prepared(config.dataset, data, start.preprocessing, config.run.seed, workers.device)
        setup = Setup(name, task, start, samples, {})
    train = setup.samples.feeds["train"]
    task.check(train.targets)
    if start.origin == "trained" and not (stored or config.training.train_epochs):
        check_fit(train, start.model, task, config.run.seed, workers)
    return setup


def _model_and_data(
    config: Config, objects: dict[str, Any], stored: Run | None, kept: RunFolder | None
) -> tuple[Start, Data]:
    texts = stored.noun == "texts" if stored else takes_texts(config.source.model)
    gives = model_gives(config.source.model, stored) if config.run.task == "auto" else None
    data = read_data(config.dataset, objects, task=config.run.task, texts=texts, gives=gives)
    if "train" not in data.splits:
        kind = "texts" if texts else "images"
        raise InputError(f"{config.dataset.data} has no training {kind} beside its other splits.")
    seed_globals(config.run.seed, Draw.WEIGHTS)
    if kept:
        return kept_start(kept, config.source, objects.get("model")).with_tokens(data)
    return starting_model(
        config.source, data, data_home(config.dataset), objects.get("model"), stored
    ).with_tokens(data)


def _policy(path: str, stored: Run | None, count: int) -> list[int] | None:
    if stored and stored.config["policy"] == path and not Path(path).exists():
        return stored.policy
    return read_policy(Path(path), count)
