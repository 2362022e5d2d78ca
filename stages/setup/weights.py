"""A model with the weights of the checkpoint that `--weights` names."""

import hashlib
from dataclasses import replace
from pathlib import Path

import filelock
import torch
from torch import nn

from infoprune import sources
from infoprune.errors import InputError, first_line
from infoprune.forward.copying import bare
from infoprune.sources import Built, Request
from infoprune.sources.heads import fit_head_to, other_class_count
from infoprune.sources.matching import load_weights, matches
from infoprune.sources.weights import State, read_weights

from ..console import warn


def with_checkpoint(source: str, request: Request, state: State, origin: str) -> tuple[Built, Request]:
    """The checkpoint decides the numbers of channels and classes, where the source can follow."""
    built = sources.build(source, request)
    stem = matches(state, built.model)[0].found.get("conv1.weight")
    if source in sources.BUILT_IN and stem is not None and stem.ndim == 4:
        request = replace(request, channels=stem.shape[1])
        built = sources.build(source, request)
    if (count := other_class_count(state, built.model)) not in (None, request.classes):
        request = replace(request, classes=count)
        built = sources.build(source, request)
    if built.rename and matches(state, built.model)[0].missing:
        state = built.rename(state)
    fill(built.model, state, origin)
    return replace(built, pretrained=True), request


def fill(model: nn.Module, state: State, origin: str) -> None:
    head = fit_head_to(bare(model), state)
    load_weights(model, state, origin)
    if head is not None and any(isinstance(each, nn.ReLU) for each in head.modules()):
        warn(
            f"{origin} has a head of several layers. It cannot tell what stood between them, so that is "
            "taken to be ReLU. If it was not, give the model as file.py:factory."
        )


def read_state(weights: str, allow_pickle: bool, home: Path) -> State:
    path = Path(weights)
    if "://" in weights:
        path = home / "weights" / hashlib.sha256(weights.encode()).hexdigest()[:16]
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    torch.hub.download_url_to_file(weights, str(path), progress=False)
        except (OSError, ValueError) as error:
            raise InputError(f"Could not download {weights} ({first_line(error)}).") from error
    try:
        return read_weights(path, allow_pickle)
    except InputError:
        if "://" in weights:
            path.unlink()  # Perhaps an error page or half a file: fetch it again next time.
        raise
