"""Reading checkpoints as people save them, and putting them into a model."""

import argparse
import hashlib
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ..errors import InputError, first_line, some

State = dict[str, Tensor]

_CONTAINERS = ("state_dict", "model", "net", "model_state_dict", "model_state")
_PREFIXES = ("module.", "_orig_mod.", "model.", "net.")


def read_weights(path: Path, allow_pickle: bool = False) -> State:
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist.")
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        if is_safetensors:
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About pickle protocols, which the user cannot act on.
            saved = torch.load(path, map_location="cpu", weights_only=not allow_pickle)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "Unsupported global" in str(error):
            raise InputError(
                f"{path} holds pickled Python objects, such as a whole module, and reading those can run "
                "code. Save model.state_dict() instead, or pass --allow-pickle if you trust the file."
            ) from error
        raise InputError(f"{path} is damaged, or is no checkpoint ({first_line(error)}).") from error
    return _state_in(saved, path)


def _state_in(saved: Any, path: Path) -> State:
    if isinstance(saved, nn.Module):
        return dict(saved.state_dict())
    if isinstance(saved, Mapping):
        for key in _CONTAINERS:
            if isinstance(saved.get(key), (Mapping, nn.Module)):
                return _state_in(saved[key], path)
        if saved and all(isinstance(value, Tensor) for value in saved.values()):
            return dict(saved)
    raise InputError(f"{path} holds no weights, at its top level or under {', '.join(_CONTAINERS)}.")


def without_wrappers(state: State, model: nn.Module) -> State:
    """Strip the prefixes that DataParallel, torch.compile and training frameworks add."""
    wanted = model.state_dict().keys()
    while not wanted & state.keys():
        prefix = next((each for each in _PREFIXES if all(key.startswith(each) for key in state)), None)
        if prefix is None:
            break
        state = {key.removeprefix(prefix): value for key, value in state.items()}
    return state


def other_class_count(state: State, model: nn.Module) -> int | None:
    """The checkpoint's number of classes, if its last layer is all that does not fit the model."""
    state, wanted = without_wrappers(state, model), model.state_dict()
    misfits = [key for key in wanted if key in state and state[key].shape != wanted[key].shape]
    counts = {(len(state[key]), len(wanted[key])) for key in misfits if state[key].ndim and wanted[key].ndim}
    only_rows = all(state[key].shape[1:] == wanted[key].shape[1:] for key in misfits)
    complete = all(key in state or key.endswith("num_batches_tracked") for key in wanted)
    return counts.pop()[0] if len(counts) == 1 and only_rows and complete else None


def load_weights(model: nn.Module, state: State, origin: object) -> None:
    state, wanted = without_wrappers(state, model), model.state_dict()
    counters = {key: value for key, value in wanted.items() if key.endswith("num_batches_tracked")}
    state = counters | state
    problems = {
        "missing": [key for key in wanted if key not in state],
        "unexpected": [key for key in state if key not in wanted],
        "of another shape": [key for key in wanted if key in state and state[key].shape != wanted[key].shape],
    }
    if any(problems.values()):
        listed = "; ".join(f"{kind}: {some(keys)}" for kind, keys in problems.items() if keys)
        raise InputError(f"{origin} holds weights of another architecture ({listed}). Check --model.")
    model.load_state_dict(state)


def plain_state(model: nn.Module) -> State:
    """Weights on the CPU, contiguous and unshared, as safetensors needs them."""
    return {
        key: value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, value in model.state_dict().items()
    }


def fingerprint(state: State) -> str:
    digest = hashlib.sha256()
    for key, value in sorted(state.items()):
        digest.update(f"{key}{tuple(value.shape)}".encode())
        digest.update(value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
