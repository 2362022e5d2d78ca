"""Putting a run together: its record, its folder, and the method's steps."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from infoprune.errors import InputError, some
from infoprune.moves.depth import Depth
from infoprune.saved.migrations import FORMAT_VERSION
from infoprune.saved.records import Run
from infoprune.saved.tokenizers import tokenizer_files
from infoprune.sources.hugging_face import without_hub_kernels
from infoprune.units import units_of

from ..config.forms import default_folder
from ..config.settings import IN_MEMORY, Config
from ..console import say
from ..data.classes import in_class_order, matched_to_model
from ..data.feed import open_feeds
from ..data.reading import data_home, read_data, with_validation
from ..data.splits import Data
from ..method import Method
from ..store.continuity import check_contents, stored_run
from ..store.folder import RunFolder
from ..tasks.match import output_of
from ..workers.group import Workers
from .model import Start, kept_start, source_is_gone, starting_model, takes_texts
from .record import record_of
from .steps import method_for
from .target import make_target, read_policy
from .task import check_matching, make_task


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
    model = without_hub_kernels(start.model).requires_grad_().to(workers.device)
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

    run = record_of(config, workers, start, data, units, policy, first_format, matches)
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
    method = method_for(config, run, task, feeds, target, depth, workers)
    return found, run, replace(method, kept_files=tokenizer_files(start.tokenizer) if texts else {})


def _in_model_order(data: Data, outputs: int, start: Start, stored: Run | None) -> Data:
    if stored and stored.first_format == 1 and set(data.classes) <= set(stored.classes):
        return in_class_order(data, stored.classes, "the run")  # Format 1 matched fewer names.
    return matched_to_model(data, outputs, None if stored and stored.first_format == 1 else start.classes)


def _policy(path: str, stored: Run | None, count: int) -> list[int] | None:
    if stored and stored.config["policy"] == path and not Path(path).exists():
        return stored.policy
    return read_policy(Path(path), count)
