"""Faster CPU kernels than PyTorch would choose. They are for a run's own work, and never for timing."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from .padding import mask_of

_LEAST_WEIGHTS = 2**16  # Of a layer, for the change of layout to pay.
_MOST_TOKENS = 320  # With more, the plain attention's matrices outgrow the other activations.


class FastLinear(TorchFunctionMode):
    """Runs large float32 linear layers in oneDNN. On AMD processors, MKL takes twice as long."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and not (kwargs or types) and _suits_onednn(*args[:2]):
            return _linear_in_onednn(*args)
        return func(*args, **kwargs or {})


class FloatAttention(TorchFunctionMode):
    """On a CPU, keeps fused attention in float32. In bf16, one new token or a gradient is far slower."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.scaled_dot_product_attention or not (args and args[0].is_cpu):
            return func(*args, **kwargs or {})
        wide, options = tree_map_only(Tensor, _widened, (args, kwargs or {}))
        with torch.autocast("cpu", enabled=False):
            return func(*wide, **options).to(args[0].dtype)


def _widened(values: Tensor) -> Tensor:
    return values.float() if values.is_floating_point() else values


class FloatDepthwise(TorchFunctionMode):
    """Under autocast on a CPU, keeps in float32 the depthwise convolutions whose bf16 gradients are slow.

    oneDNN has a kernel of their own only at 3×3 and a stride of 1. Without, they take up to 90 times as long.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.conv2d or kwargs or not _has_slow_gradients(*args):
            return func(*args, **kwargs or {})
        values, weight, bias, *options = args
        with torch.autocast("cpu", enabled=False):
            output = func(values.float(), weight.float(), bias if bias is None else bias.float(), *options)
        return output.to(torch.get_autocast_dtype("cpu"))


def convolutions_for_training(
    model: nn.Module, device: torch.device, autocast: torch.dtype | None
) -> AbstractContextManager[Any]:
    """A mode slows every operation a little, so only a model that can gain gets it."""
    is_grouped = any(isinstance(each, nn.Conv2d) and each.groups > 1 for each in model.modules())
    return FloatDepthwise() if is_grouped and autocast and device.type == "cpu" else nullcontext()


def _has_slow_gradients(values: Tensor, weight: Tensor, _bias: Any = None, stride: Any = 1, *_: Any) -> bool:
    is_depthwise = weight.shape[1] == 1 and values.shape[-3] > 1
    is_usual = weight.shape[2:] == (3, 3) and stride in (1, (1, 1), [1, 1])
    return is_depthwise and not is_usual and torch.is_grad_enabled() and torch.is_autocast_enabled("cpu")


def products(lefts: Tensor, rights: Tensor) -> Tensor:
    """`lefts @ rights`, for two stacks of matrices."""
    if not _suits_onednn(lefts, rights[0]):
        return lefts @ rights
    return torch.stack([_linear_in_onednn(left, right.T) for left, right in zip(lefts, rights, strict=True)])


def _linear_in_onednn(values: Tensor, *parameters: Tensor) -> Tensor:
    return functional.linear(values.contiguous().to_mkldnn(), *parameters).to_dense()


def _suits_onednn(values: Tensor, weight: Tensor) -> bool:
    return (
        weight.numel() >= _LEAST_WEIGHTS
        and values.is_cpu
        and values.dtype == weight.dtype == torch.float32
        and values.ndim > 1
        and values.numel() > 0
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or values.is_nested)
        and not values.is_mkldnn  # The mode is in force twice.
        and torch.backends.mkldnn.is_available()
    )


def attention_for_training(
    inputs: object, device: torch.device, autocast: torch.dtype | None
) -> AbstractContextManager[Any]:
    """Fused attention sums its gradients in a new order each time on a GPU, and is slow in bf16 on a CPU."""
    is_short = (mask := mask_of(inputs)) is not None and mask.shape[1] <= _MOST_TOKENS
    is_plain = device.type == "cuda" or (device.type == "cpu" and autocast is not None and is_short)
    return sdpa_kernel(SDPBackend.MATH) if is_plain else nullcontext()
