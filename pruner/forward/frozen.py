"""A frozen copy of a model that computes the same, faster."""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TypeVar

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from ..errors import raise_if_out_of_memory
from ..structure.graph import Graph
from ..structure.placeholders import replace_module
from .copying import copied
from .inputs import Inputs, first_tensor, in_layout, tensors_in, varied_pair
from .logits import Logits
from .modes import measuring
from .outputs import agree, output_for

T = TypeVar("T")
_CACHE_VALUES = 2**19  # Activations of this size stay in a CPU's cache from one layer to the next.
_THREADED_VALUES = 2**22  # Threads meet after each layer, which costs more than the cache saves.
_GPU_BYTES_PER_VALUE = 256  # Of the card's memory, for each value of a chunk's largest activation.
_WEIGHTS_PER_SAMPLE = 2**16


class Frozen:
    """An eval-mode copy, with the memory layout and the number of samples at once that suit it.

    The modules in `watched` still put out what they did; others may have a BatchNorm folded in.
    """

    def __init__(
        self,
        model: nn.Module,
        graph: Graph,
        example: Inputs,
        fold: bool = True,
        watched: Collection[str] = (),
    ) -> None:
        folded = _with_norms_folded(model, graph, example, watched) if fold else None
        self.model = (copied(model) if folded is None else folded).eval().requires_grad_(False)
        self.logits = Logits(self.model, graph.squashed)
        self.layout = to_fastest_layout(self.model, example)
        self.chunk = chunk_size(graph, first_tensor(example).device)


def chunk_size(graph: Graph, device: torch.device, threads: int | None = None) -> int:
    """How many samples to push through the model at once."""
    on_cpu = _CACHE_VALUES if (threads or torch.get_num_threads()) == 1 else _THREADED_VALUES
    largest = max(math.prod(op.shape) for op in graph.ops if op.from_input)
    # Weights that outgrow the cache are read anew for each chunk, so more samples must share that.
    least = min(32, max(4, max(graph.sizes.values(), default=0) // _WEIGHTS_PER_SAMPLE))
    return min(1024, max(least, (on_cpu if device.type == "cpu" else _gpu_values(device)) // largest))


def _gpu_values(device: torch.device) -> int:
    """From all its memory, not what is free now, so that a resumed run sums in the same order."""
    return torch.cuda.get_device_properties(device).total_memory // _GPU_BYTES_PER_VALUE


def with_room(work: Callable[[int], T], chunk: int) -> tuple[T, int]:
    """What `work` gives for a chunk size, which is halved for as long as a GPU's memory runs out."""
    while chunk > 1:
        with suppress(torch.OutOfMemoryError):
            return work(chunk), chunk
        chunk //= 2
    return work(1), 1


def to_fastest_layout(model: nn.Module, example: Inputs) -> torch.memory_format:
    """Switch the model to channels-last unless its code relies on the default layout."""
    if any(tensor.ndim == 4 for tensor in tensors_in(example)):
        try:
            model.to(memory_format=torch.channels_last)
            with measuring(model):
                output_for(model, in_layout(varied_pair(example), torch.channels_last))
            return torch.channels_last
        except RuntimeError as error:  # Typically a `view` of a feature map.
            raise_if_out_of_memory(error)
            to_default_layout(model)
    return torch.contiguous_format


def to_default_layout(model: nn.Module) -> None:
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.ndim > 2 or not tensor.is_contiguous():
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)


def _with_norms_folded(
    model: nn.Module, graph: Graph, example: Inputs, watched: Collection[str]
) -> nn.Module | None:
    """A copy with each BatchNorm folded into the convolution before it, if that changes nothing."""
    frozen = copied(model).eval()
    for op in graph.ops:
        if op.name != "batch_norm" or len(op.inputs) != 1 or op.inputs[0].consumers != [op]:
            continue
        paths = op.inputs[0].module, op.module
        conv, norm = (frozen.get_submodule(path) for path in paths)
        plain = type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d and norm.running_mean is not None
        hooked = any(each._forward_pre_hooks or each._forward_hooks for each in (conv, norm))
        seen = any(call.path in watched and call.output is op.inputs[0] for call in op.inputs[0].stack)
        if plain and not hooked and not seen and all(graph.calls[path] == 1 for path in paths):
            replace_module(frozen, paths[0], fuse_conv_bn_eval(conv, norm))  # type: ignore[type-var, arg-type]
            replace_module(frozen, paths[1], nn.Identity())
    pair = varied_pair(example)
    with measuring(model):
        try:
            return frozen if agree(output_for(frozen, pair), output_for(model, pair)) else None
        except AttributeError:  # The model's code reads a BatchNorm's attributes.
            return None
