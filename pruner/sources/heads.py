"""Giving a model the head that its checkpoint was trained with."""

import os
import re

import torch
from torch import nn

from ..errors import InputError, some
from .matching import Match, matches
from .weights import State


def other_class_count(state: State, model: nn.Module) -> int | None:
    """The checkpoint's number of classes, if only numbers of outputs do not fit the model."""
    match, wanted = matches(state, model)[0], model.state_dict()
    pairs = [(match.found[key].shape, wanted[key].shape) for key in match.misshapen]
    counts = {theirs[:1] for theirs, _ in pairs}
    only_rows = all(theirs and theirs[1:] == ours[1:] for theirs, ours in pairs)
    return counts.pop()[0] if len(counts) == 1 and only_rows and not match.missing else None


def fit_head_to(model: nn.Module, state: State, relu_head: bool = False) -> None:
    """Follow the checkpoint in its first convolution's inputs, and in a head of one linear layer.

    Weights do not tell what stood between or around several layers, unless `relu_head` says so.
    """
    match = matches(state, model)[0]
    if path := _replaced_head(model, match):
        weights = {
            key.removeprefix(f"{path}."): each
            for key, each in (match.found | match.beside).items()
            if key.startswith(f"{path}.")
        }
        old = model.get_submodule(path)
        width = next(each.in_features for each in old.modules() if type(each) is nn.Linear)
        if "weight" in weights and weights["weight"].ndim == 2:
            model.set_submodule(path, nn.Linear(width, len(weights["weight"]), "bias" in weights))
        elif relu_head:
            model.set_submodule(path, _relu_head(weights, width))
        else:
            raise InputError(
                f"The weights are for a model with another {path} ({some(weights)}). They do not tell which "
                "layers without weights it had, such as activations. Give your own function that builds "
                "the model with that head: file.py:factory."
            )
        return
    first = next((each for each in model.modules() if isinstance(each, nn.Conv2d)), None)
    linears = {path: each for path, each in model.named_modules() if type(each) is nn.Linear}
    # Only a head and its auxiliary twins. An inner layer with other outputs was narrowed, or is wrong.
    classes = [
        linears[path].out_features for path in list(linears)[-1:] if f"{path}.weight" in match.misshapen
    ]
    for path in (key.removesuffix(".weight") for key in match.misshapen if key.endswith(".weight")):
        layer, weight = model.get_submodule(path), match.found[f"{path}.weight"]
        if (
            type(layer) is nn.Linear
            and layer.out_features in classes
            and weight.shape[1:] == (layer.in_features,)
        ):
            model.set_submodule(path, nn.Linear(layer.in_features, len(weight), layer.bias is not None))
        elif first and layer is first and weight[:, :1].shape == first.weight[:, :1].shape:
            first.in_channels, first.weight = weight.shape[1], nn.Parameter(torch.zeros(weight.shape))


def _replaced_head(model: nn.Module, match: Match) -> str | None:
    """The module that holds the last linear layer, and the checkpoint's layers that the model lacks there."""
    last = [path for path, module in model.named_modules() if type(module) is nn.Linear][-1:]
    top = last[0].partition(".")[0] if last else None
    added = [
        key.split(".")[:-1] for key in match.beside if key.startswith(f"{top}.") and key.endswith(".weight")
    ]
    if not added:
        return None
    path = ".".join(os.path.commonprefix([*added, last[0].split(".")]))  # noqa: RUF071
    parts = [each for each in model.get_submodule(path).modules() if not isinstance(each, nn.Sequential)]
    return (
        path if all(type(each) in (nn.Linear, nn.Dropout, nn.ReLU, nn.Hardswish) for each in parts) else None
    )


def _relu_head(state: State, width: int) -> nn.Module:
    """Numbered layers stand in their places. Named ones stand in the order in which their sizes chain."""
    head, wants_activation = nn.Sequential(), False
    if not all(re.fullmatch(r"\d{1,2}\.\w+", key) for key in state):
        layers = {key[:-7]: each for key, each in sorted(state.items()) if re.fullmatch(r"\w+\.weight", key)}
        while name := next((name for name, each in layers.items() if each.shape[1:] == (width,)), None):
            if len(head):
                head.add_module(f"before_{name}", nn.ReLU())
            head.add_module(name, nn.Linear(width, width := len(layers.pop(name)), f"{name}.bias" in state))
        return head
    for index in range(max(int(key.partition(".")[0]) for key in state) + 1):
        if f"{index}.running_mean" in state:
            head.append(nn.BatchNorm1d(width))
        elif (weight := state.get(f"{index}.weight")) is None:
            head.append(nn.ReLU() if wants_activation else nn.Identity())
            wants_activation = False
        else:
            head.append(nn.Linear(width, width := len(weight), f"{index}.bias" in state))
            wants_activation = True
    return head
