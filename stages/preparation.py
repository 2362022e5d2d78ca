"""From a configuration to a job. Bad input is refused here, before anything is written."""

import json
import platform
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import nn

import infoprune
from infoprune.errors import InputError
from infoprune.runfiles import FORMAT_VERSION, Record, checksum
from infoprune.sources import is_own_code
from infoprune.sources.weights import fingerprint
from infoprune.structure.branches import Structure
from infoprune.structure.discovery import analyse
from infoprune.units import checked_units

from .config import Config
from .continuity import check_contents, check_settings
from .data import data_home, in_class_order, read_data
from .data.base import Data
from .data.feed import open_feeds
from .data.rounds import check_classes
from .folder import RunFolder
from .job import Job
from .settings import IN_MEMORY, as_record, default_folder
from .starting import Start, bare, class_count_error, from_run, starting_model
from .targets import make_target, read_policy
from .workers import Workers


def prepare(config: Config, objects: dict[str, Any], workers: Workers) -> Job:
    """`objects` holds an `nn.Module` under `model`, and `Dataset`s under `data`, `val` and `test`."""
    for name in ("model", "data", "val", "test"):
        if getattr(config, name) == IN_MEMORY and name not in objects:
            raise InputError(
                f"This run's {name} was passed from Python. Call infoprune.stages.run again to continue."
            )
    if config.weights and not config.data:
        raise InputError("--weights needs --data: the images that the model classifies.")
    # An object has no name to find its run by, so that folder is named from the content, below.
    folder = RunFolder(config.out or default_folder(config)) if config.out or not objects else None
    stored = workers.on_first(partial(_stored_run, folder, config)) if folder else None

    data = read_data(config, objects)
    if "train" not in data.splits:
        raise InputError(f"{config.data} has no training images. Expected a train folder beside the others.")
    kept = bool(stored and folder and _source_is_gone(config) and folder.results())
    start = (
        _kept_start(folder, config, objects)
        if kept and folder
        else starting_model(config, data, objects.get("model"))
    )
    data = matched_classes(start, data, config)
    check_classes(data.splits["train"].labels, data.classes)
    model, example = start.model.to(workers.device), start.example(workers.device)
    structure = analyse(model, example)
    check_outputs(structure, data)
    units = checked_units(model, structure, example)
    if start.origin == "new head" and structure.graph.head:
        # Zeros keep random values out of the fingerprint. Before the check, they would hide any fault.
        for parameter in model.get_submodule(structure.graph.head).parameters():
            nn.init.zeros_(parameter)
    policy = _policy(config.policy, stored, len(units)) if config.policy and units else None
    target = make_target(config, units, structure, policy)

    record: Record = _record(config, workers, start, data) | {
        "policy": policy,
        "units": [asdict(unit) for unit in units],
    }
    if stored and kept:
        record["fingerprints"]["weights"] = stored["fingerprints"]["weights"]
        record |= {name: stored[name] for name in ("origin", "val_flatters")}
    folder = folder or RunFolder(default_folder(config, json.dumps(record["fingerprints"])))
    workers.on_first(lambda: check_folder(folder, config, record))
    feeds = open_feeds(
        data, data.splits, start.preprocessing, data_home(config), workers.device, config.loader_workers
    )
    return Job(config, workers, folder, record, data, feeds, model, structure, example, units, target)


def check_folder(folder: RunFolder, config: Config, record: Record) -> None:
    if _stored_run(folder, config):
        check_contents(folder, record)
        folder.verify()


def matched_classes(start: Start, data: Data, config: Config) -> Data:
    """Number the data's classes as an earlier run's model does."""
    if start.classes is None or start.classes == data.classes or config.classes:
        return data
    if len(start.classes) == len(data.classes) and not set(start.classes) & set(data.classes):
        return data  # Other names for as many classes, such as `airplane` and `0`.
    return in_class_order(data, start.classes, "the earlier run")


def check_outputs(structure: Structure, data: Data) -> None:
    shape = structure.graph.output.shape
    if len(shape) != 2:
        raise InputError(f"The model must return logits of shape [images, classes], not {list(shape)}.")
    if shape[1] != len(data.classes):
        raise class_count_error(shape[1], len(data.classes))


def _stored_run(folder: RunFolder, config: Config) -> Record | None:
    folder.check_usable()
    if not folder.exists():
        return None
    check_settings(folder, config)
    return folder.run()


def _policy(path: str, stored: Record | None, count: int) -> list[int]:
    if stored and stored["config"]["policy"] == path and not Path(path).exists():
        return stored["policy"]
    return read_policy(Path(path), count)


def _source_is_gone(config: Config) -> bool:
    paths = [Path(each) for each in (config.weights, config.model) if each and ".py:" not in each]
    return any(path.is_absolute() and not path.exists() for path in paths)


def _kept_start(folder: RunFolder, config: Config, objects: dict[str, Any]) -> Start:
    """Stage 0 holds the starting weights, so a run outlives the file that they came from."""
    own = config.model if config.model and is_own_code(config.model) else None
    module = bare(objects["model"]) if "model" in objects else None
    return from_run(folder, 0, replace(config, architecture=config.architecture or own), module)


def _record(config: Config, workers: Workers, start: Start, data: Data) -> Record:
    state = start.model.state_dict()
    # Random initial weights differ between torch builds, and are not the user's input.
    random = start.origin == "scratch" and config.train_epochs != 0
    layout = checksum(str([(key, tuple(value.shape)) for key, value in state.items()]).encode())
    fingerprints = {name: split.fingerprint() for name, split in data.splits.items()}
    device = workers.device
    record = {
        "format_version": FORMAT_VERSION,
        "config": as_record(config),
        "versions": {"infoprune": infoprune.__version__}
        | {name: version(name) for name in ("torch", "torchvision", "numpy")},
        "environment": {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
            "workers": workers.count,
            "threads": torch.get_num_threads(),
        },
        "fingerprints": fingerprints | {"weights": layout if random else fingerprint(state)},
        "images": {name: len(split) for name, split in data.splits.items()},
        "classes": data.classes,
        "preprocessing": asdict(start.preprocessing),
        "architecture": start.architecture,
        "origin": start.origin,
        "val_flatters": data.val_is_cut and start.origin != "new head" and not random,
    }
    return json.loads(json.dumps(record))
