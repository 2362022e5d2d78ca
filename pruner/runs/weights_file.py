"""A stage's `model.safetensors`, written and read one tensor at a time."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ..errors import InputError, some
from ..language.notes import is_causal, notes_of

_TYPES = {
    **{"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "complex64": "C64"},
    **{"int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8", "uint8": "U8", "bool": "BOOL"},
}
_BYTES_PER_OPENING = 2**26  # What was read of an open file stays in memory.


def write_weights(model: nn.Module, file: BinaryIO) -> None:
    """The library's own writer needs all the tensors at once."""
    state, header, end = _tensors_of(model), {}, 0
    types = {name: each.dtype for name, each in state.items()}
    if is_causal(model):
        types |= dict.fromkeys(dict(model.named_parameters()), notes_of(model).stored_type)
    for name in sorted(state, key=lambda name: (-types[name].itemsize, name)):  # So that each is aligned.
        start, end = end, end + state[name].numel() * types[name].itemsize
        kind = _TYPES[str(types[name]).removeprefix("torch.")]
        header[name] = {"dtype": kind, "shape": list(state[name].shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in (name for name in header if state[name].numel()):
        values = state[name].detach().to("cpu", types[name]).contiguous()
        file.write(values.reshape(-1).view(torch.uint8).numpy().data)


def stream_weights(path: Path) -> Iterator[tuple[str, Tensor]]:
    with safe_open(path, "pt") as file:
        names = list(file.keys())[::-1]
    while names:
        with safe_open(path, "pt") as file:
            size = 0
            while names and size < _BYTES_PER_OPENING:
                size += (tensor := file.get_tensor(name := names.pop())).nbytes
                yield name, tensor


@torch.no_grad()
def take_weights(model: nn.Module, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Models that share a weight with this one keep theirs, and go on sharing those that are equal."""
    if not is_causal(model):
        model.load_state_dict(dict(tensors))
        return
    left = _tensors_of(model)
    for name, tensor in tensors:
        if name not in left or (own := left.pop(name)).shape != tensor.shape:
            raise InputError(f"The saved weight {name} does not fit the model.")
        if not torch.equal(own, values := tensor.to(own.device, own.dtype, copy=True)):
            own.data = values
    if left:
        raise InputError(f"The saved weights lack {some(left)}.")


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """A language model's tied weights are large, so they come once."""
    state = model.state_dict(keep_vars=True)
    firsts = {id(each): name for name, each in reversed(state.items())}
    return {name: each for name, each in state.items() if not is_causal(model) or firsts[id(each)] == name}
