"""A frozen copy of a model that computes the same, faster."""

import copy
import math

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from .modules import agree, logits_of, measuring, replace_module, varied_pair
from .structure.graph import Graph

_CACHE_VALUES = 2**19  # Activations of this size stay in a CPU's cache from one layer to the next.
_THREADED_VALUES = 2**22  # Threads meet after each layer, which costs more than the cache saves.
_GPU_VALUES = 2**28


def chunk_size(graph: Graph, device: torch.device, threads: int | None = None) -> int:
    """How many images to push through the model at once."""
    on_cpu = _CACHE_VALUES if (threads or torch.get_num_threads()) == 1 else _THREADED_VALUES
    largest = max(math.prod(op.shape) for op in graph.ops if op.from_images)
    return min(1024, max(4, (on_cpu if device.type == "cpu" else _GPU_VALUES) // largest))


def to_fastest_layout(model: nn.Module, example: Tensor) -> torch.memory_format:
    """Switch the model to channels-last unless its code relies on the default layout."""
    if example.ndim == 4:
        try:
            model.to(memory_format=torch.channels_last)
            with measuring(model):
                model(varied_pair(example).contiguous(memory_format=torch.channels_last))
            return torch.channels_last
        except RuntimeError:  # Typically a `view` of a feature map.
            to_default_layout(model)
    return torch.contiguous_format


def to_default_layout(model: nn.Module) -> None:
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)


def frozen_copy(model: nn.Module, graph: Graph, example: Tensor) -> nn.Module:
    """An eval-mode copy with each BatchNorm folded into the convolution before it."""
    frozen = copy.deepcopy(model).eval()
    for op in graph.ops:
        if op.name != "batch_norm" or len(op.inputs) != 1 or op.inputs[0].consumers != [op]:
            continue
        paths = op.inputs[0].module, op.module
        conv, norm = (frozen.get_submodule(path) for path in paths)
        plain = type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d and norm.running_mean is not None
        if plain and all(graph.calls[path] == 1 for path in paths):
            replace_module(frozen, paths[0], fuse_conv_bn_eval(conv, norm))  # type: ignore[type-var, arg-type]
            replace_module(frozen, paths[1], nn.Identity())
    pair = varied_pair(example)
    with measuring(model):
        try:
            same = agree(logits_of(frozen(pair.clone())), logits_of(model(pair.clone())))
        except AttributeError:  # The model's code reads a BatchNorm's attributes.
            same = False
    return (frozen if same else copy.deepcopy(model).eval()).requires_grad_(False)
