"""Computing in float what an int8 file would, so that training can adapt to it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..structure.graph import Graph, function_name
from .rounding import LARGEST, ROW_LEVELS, Range, balanced, grid

_LAYERS = {"conv1d", "conv2d", "conv3d", "linear"}


class FakeQuantize(TorchFunctionMode):
    """While it is active, these layers of this model round their weights, inputs and outputs.

    `ranges` gives each layer's input and output range, by path. None stands for an input with a range for
    each row, and for an output that stays as it is.
    """

    def __init__(
        self, model: nn.Module, graph: Graph, ranges: Mapping[str, tuple[Range | None, Range | None]]
    ) -> None:
        super().__init__()
        weights = dict(model.named_parameters())
        normed = {op.module for op in graph.ops if [each.name for each in op.consumers] == ["batch_norm"]}
        self.layers = {
            id(weights[f"{path}.weight"]): (*ends, path in normed)
            for path, ends in ranges.items()
            if f"{path}.weight" in weights
        }
        self.before_norm: Any = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function_name(func), kwargs or {}
        if name == "batch_norm" and args and args[0] in self.before_norm:
            return _rounded(func(*args, **kwargs), self.before_norm[args[0]])
        if name not in _LAYERS or len(args) < 2 or id(args[1]) not in self.layers:
            return func(*args, **kwargs)
        values, weight, *rest = args
        reads, writes, is_normed = self.layers[id(weight)]
        values = _rounded(values, reads) if reads else _rounded_rows(values, ROW_LEVELS)
        result = func(values, _rounded_weight(weight), *rest, **kwargs)
        if writes and is_normed:  # The file has the norm folded in, and so rounds after it.
            self.before_norm[result] = writes
        return _rounded(result, writes) if writes and not is_normed else result


def _rounded(values: Tensor, ends: Range) -> Tensor:
    return torch.fake_quantize_per_tensor_affine(values.float(), *grid(ends), 0, 255).to(values.dtype)


def _rounded_rows(values: Tensor, levels: int) -> Tensor:
    """Round each row on its own scale, with gradients that pass straight through."""
    exact = values.detach().float()
    steps = exact.abs().amax(-1, keepdim=True).clamp(min=1e-20) / levels
    return values + ((exact / steps).round() * steps - exact).to(values.dtype)


def _rounded_weight(weight: Tensor) -> Tensor:
    if weight.ndim == 2:
        return _rounded_rows(weight, LARGEST)
    return weight + (torch.from_numpy(balanced(weight.detach().cpu().numpy())).to(weight) - weight).detach()
