"""Trying a user's Task before any training."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from infoprune.backends.clock import Clock
from infoprune.errors import InputError, users_code
from infoprune.forward.copying import copied
from infoprune.forward.frozen import to_fastest_layout
from infoprune.forward.inputs import example_of, first_tensor
from infoprune.forward.logits import Logits
from infoprune.forward.whole import swapped, whole

from ..config.forms import flag
from ..config.settings import Config
from ..data.feed import Feed
from ..loaders.plain import SPLITS
from ..tasks.evaluation import Forward
from ..tasks.own import OwnTask
from ..workers.group import Workers
from ..workers.seeds import globals_restored, seed_globals

_FOR_FILES = ("weights", "image_size", "mean", "std", "max_length", "classes", "input_column", "label_column")
_ONLY_OUTPUTS = (
    "With int8 it is called on a model that only gives the file's outputs, and computes no loss of its own."
)


def check_settings(config: Config, objects: dict[str, Any]) -> None:
    settings, training = config.flat(), config.training
    for name in ("model", *SPLITS.values()):
        if name not in objects and (settings[name] or name in ("model", "data")):
            kind = "an nn.Module" if name == "model" else "a DataLoader, a Dataset or an iterable of batches"
            raise InputError(f"With a Task or a DataLoader, {name} must be {kind}.")
    unused = [name for name in _FOR_FILES if settings[name]] + ["augment"] * (
        training.augment not in ("auto", "none")
    )
    if unused:
        raise InputError(f"Your own code prepares the model and its batches. Leave out {flag(unused[0])}.")
    if not objects["task"].loss and (training.train_epochs or not training.distill):
        name = "train_epochs" if training.train_epochs else "distill=False"
        raise InputError(
            f"The Task has no loss, so there is only the starting model to learn from. Leave out {name}."
        )


def with_loss_tried(task: OwnTask, batch: Any, seed: int) -> tuple[OwnTask, float]:
    """Also finds whether the user's loss can take the faster layout."""

    def tried(is_fast: bool) -> tuple[torch.memory_format, float]:
        model = copied(task.original).requires_grad_()
        example = example_of(task.taken, first_tensor(list(model.parameters())).device)
        layout = to_fastest_layout(model, example) if is_fast else torch.contiguous_format
        if not task.given.loss:
            return layout, 0.0
        with globals_restored(), torch.enable_grad():
            seed_globals(seed)
            loss = task.loss(whole(model.train()), swapped(batch, Tensor.clone))
            with users_code("The backward pass of the Task's loss"):
                loss.backward()
        gradients = [each.grad for each in model.parameters() if each.grad is not None]
        if not gradients or not loss.isfinite() or not nn.utils.get_total_norm(gradients).isfinite():
            what = f"is {loss.item()}" if not loss.isfinite() else "has NaN or no gradients to the model"
            raise InputError(
                f"The Task's loss {what} on the first batch. It must call the model that it is given."
            )
        return layout, loss.item()

    _, loss = tried(False)
    try:
        return replace(task, layout=tried(True)[0]), loss
    except InputError:
        return task, loss


def check_file_serves(task: OwnTask, clock: Clock, val: Feed, workers: Workers) -> None:
    """An int8 file is judged by the user's metric too, which must therefore be able to call one."""
    assert val.walk
    content = workers.on_first(lambda: clock.serve(task.original).content)
    part = val.walk.parts(len(task.spreads["val"]))[0]
    found = []
    for model in (task.original, Forward.of_file(clock.backend, content, Logits(task.original, False))):
        try:
            with task.callable(model, val) as own:
                found.append(task.measured(own, part, workers, "Trying the metric on a file"))
        except InputError as error:
            raise InputError(f"{error} {_ONLY_OUTPUTS}") from error.__cause__
    if not math.isclose(*found, rel_tol=0.05, abs_tol=task.spreads["val"].std()):
        raise InputError(
            f"The Task's metric gives {found[0]:.4g} for the model, but {found[1]:.4g} for its file."
        )
