"""The pipeline as a Python call."""

import multiprocessing
import os
from pathlib import Path
from typing import Any

from torch import nn

from infoprune.errors import InputError, RunError
from infoprune.task import Task

from .config.fields import IN_MEMORY
from .config.forms import default_folder
from .config.parsing import configured
from .data.feed import MAIN_GUARD
from .session import execute
from .workers.launch import launch
from .workers.process import process_restored


def run(model: Any = None, data: Any = None, *, val: Any = None, test: Any = None, **settings: Any) -> Path:
    """Prune a model stage by stage, or continue that work, and return the run folder.

    Args:
        model: Whatever `--model` takes, or a trained `nn.Module`, which is left unchanged.
        data: Whatever `--data` takes, or a `Dataset` of (inputs, label) pairs, or of inputs alone.
            Or a `DataLoader`, or another iterable of batches that can be walked again.
        val: Validation samples, likewise. By default they are cut from `data`.
        test: Test samples, likewise. They are reported on, and decide nothing.
        **settings: The flags of `infoprune run`, with underscores: `remove=15, stages=3`. `task` may
            also be an `infoprune.Task`.

    Raises:
        ValueError: The input is unusable. Nothing has been written.
        RuntimeError: The work could not go on. The same call continues it.
    """
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise InputError(MAIN_GUARD)
    given = {"model": model, "data": data, "val": val, "test": test}
    named = {name: value for name, value in given.items() if isinstance(value, (str, os.PathLike))}
    objects = {name: value for name, value in given.items() if value is not None and name not in named}
    if not isinstance(objects.get("model", nn.Module()), nn.Module):
        raise InputError(f"model must be a name, a path or an nn.Module, not {type(model).__name__}.")
    file, in_memory = settings.pop("config", None), dict.fromkeys(objects, IN_MEMORY)
    if isinstance(settings.get("task"), Task):
        objects["task"] = settings.pop("task")
    config = configured(settings | named | in_memory, file)
    is_limited = configured(settings | named | in_memory | {"preset": None}, file).target.max_drop is not None
    if "task" in objects and config.target.max_drop is not None and not is_limited:
        raise InputError("With a Task, give the preset a target, or max_drop in your metric's own units.")
    if config.workers.nproc == 1 or "RANK" in os.environ:
        with process_restored():
            return execute(config, objects)
    if objects:
        raise InputError(
            "nproc cannot hand objects to other processes. Start your script with torchrun instead, "
            "or pass the model as 'file.py:factory' and the data as a path."
        )
    if status := launch(config.with_secrets(), config.workers.nproc):
        kind = {1: RunError, 2: InputError}.get(status, KeyboardInterrupt)
        raise kind("The workers stopped; their message is above.")
    return Path(config.run.out or default_folder(config))
