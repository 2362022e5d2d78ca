"""Reading checkpoints as people save them."""

import hashlib
import pickle
import types
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ..errors import InputError, first_line, raise_if_out_of_memory

State = dict[str, Tensor]

_TENSOR_BUILDERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")


def read_weights(path: Path, allow_pickle: bool = False) -> State:
    """Every tensor in the file, under the dotted path of the keys that lead to it."""
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist.")
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        if is_safetensors:
            return safetensors.torch.load_file(path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About pickle protocols, which the user cannot act on.
            saved = _unpickled(path, allow_pickle)
        state = dict(_tensors(saved, ""))
    except Exception as error:
        raise_if_out_of_memory(error)
        raise InputError(f"{path} is damaged, or is no checkpoint ({first_line(error)}).") from error
    holds_module = any(
        getattr(each, "is_module", False) for each in (saved, *getattr(saved, "values", list)())
    )
    if not state or (holds_module and not any(each.ndim > 1 for each in state.values())):
        raise InputError(
            f"{path} holds no weights, unless inside pickled Python objects, such as a whole module. Reading "
            "those can run code. Save model.state_dict() instead, or pass --allow-pickle if you trust the "
            "file."
        )
    return state


def _unpickled(path: Path, allow_pickle: bool) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=not allow_pickle)
    except pickle.UnpicklingError:
        if allow_pickle:
            raise
    # torch refuses a whole file for one object that it does not know, such as a NumPy scalar.
    reader = types.SimpleNamespace(
        __name__="inert",
        Unpickler=_InertUnpickler,
        load=lambda file, **options: _InertUnpickler(file, **options).load(),
    )
    return torch.load(path, map_location="cpu", weights_only=False, pickle_module=reader)


class _Inert(dict):
    """Stands in for any pickled class or function, and does nothing."""

    is_module = False
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_args: Any, **_options: Any) -> None:
        pass

    def __call__(self, *_args: Any) -> "_Inert":
        return _Inert()

    def __setstate__(self, state: Any) -> None:
        self.is_module = isinstance(state, dict) and "_modules" in state

    append = extend = add = __call__


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch._utils" and name in _TENSOR_BUILDERS:
            return getattr(torch._utils, name)
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return getattr(torch, name)
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else type(name, (_Inert,), {})


def _tensors(saved: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(saved, Tensor):
        yield path[:-1], saved
    elif isinstance(saved, nn.Module):
        yield from _tensors(saved.state_dict(), path)
    elif isinstance(saved, (Mapping, list, tuple)):
        for key, value in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
            yield from _tensors(value, f"{path}{key}.")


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
