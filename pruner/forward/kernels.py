"""Faster CPU kernels than PyTorch would choose. They are for a run's own work, and never for timing."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from .padding import mask_of

_LEAST_WEIGHTS = 2**16  # Of a layer, for the change of layout to pay.
_MOST_TOKENS = 320  # With more, the plain attention's matrices outgrow the other activations.


class FastLinear(TorchFunctionMode):
    """Runs large float32 linear layers in oneDNN. On AMD processors, MKL takes twice as long."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and not (kwargs or types) and _suits_onednn(*args[:2]):
            return _linear_in_onednn(*args)
        return func(*args, **kwargs or {})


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
