"""Counting multiply-accumulates with torch's formulas."""

import math
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

_CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


class MacCounter(TorchDispatchMode):
    """Stands in for `FlopCounterMode`, which misses the CPU's fused attention, and whose module
    tracking fails without gradients when a module is handed a view of a parameter."""

    macs = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket is _CPU_ATTENTION:
            query, key, value = (tensor.shape for tensor in args[:3])
            self.macs += math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
        elif formula := flop_registry.get(func.overloadpacket):
            self.macs += formula(*args, **(kwargs or {}), out_val=result) // 2
        return result
