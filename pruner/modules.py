"""Running a model without leaving a trace on it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .errors import InputError


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to the leaves of nested lists, tuples, dicts and slices."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([map_nested(function, item) for item in value])
    if isinstance(value, dict):
        items = {key: map_nested(function, item) for key, item in value.items()}
        return items if kind is dict else kind(**items)
    if kind is slice:
        return slice(*map_nested(function, (value.start, value.stop, value.step)))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return kind(*map_nested(function, tuple(value)))
    return function(value)


def cloned(value: Any) -> Any:
    return map_nested(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, value)


def logits_of(output: Any) -> Tensor:
    """The logits in a model's output: a tensor, an object or dict with `logits`, or a tuple's first."""
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    logits = next(tensors_in(output if named is None else named), None)
    if logits is None:
        raise InputError(f"The model returns {type(output).__name__}, which holds no logits.")
    return logits


def device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def replace_module(model: nn.Module, path: str, module: nn.Module) -> None:
    parent, _, name = path.rpartition(".")
    module.training = model.get_submodule(path).training
    model.get_submodule(parent)._modules[name] = module


@contextmanager
def measuring(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Each module gets its own mode back afterwards."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def batch_statistics(model: nn.Module) -> Iterator[None]:
    """Make BatchNorm normalise by the batch at hand, leaving its running statistics as they are."""
    norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    before = [(norm.training, norm.track_running_stats) for norm in norms]
    for norm in norms:
        norm.training, norm.track_running_stats = True, False
    try:
        yield
    finally:
        for norm, state in zip(norms, before, strict=True):
            norm.training, norm.track_running_stats = state


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference as a share of the largest expected value; infinite if incomparable."""
    if actual.shape != expected.shape:
        return float("inf")
    error = (actual - expected).abs().max() / expected.abs().max().clamp(min=1e-12)
    return float(error.nan_to_num(nan=float("inf")))


def agree(actual: Tensor, expected: Tensor) -> bool:
    """Whether two ways to compute an output differ by rounding only (TF32's, on a GPU)."""
    exact = expected.device.type == "cpu" and expected.element_size() >= 4
    return relative_error(actual, expected) <= (1e-3 if exact else 2e-2)


def varied_pair(example: Tensor) -> Tensor:
    """Two unlike images, to check on another batch size what was recorded on `example[:1]`."""
    noise = torch.randn(example[:1].shape, generator=torch.Generator().manual_seed(0))
    return torch.cat([example[:1], noise.to(example)])
