"""Getting a model of one's own to work on."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from ..errors import InputError, first_line, raise_if_out_of_memory
from ..language.notes import is_causal
from .inputs import tensors_in

_RANDOM = {"normal_", "uniform_", "kaiming_uniform_", "trunc_normal_"}


class Uninitialised(TorchFunctionMode):
    """Weights that are about to be replaced stay as they were allocated, and so take no time or memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _RANDOM:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


def copied(model: nn.Module) -> nn.Module:
    """A deep copy, also where hooks such as `weight_norm` have left computed tensors on modules.

    A language model is too large for that, so its copy shares the weights' values. Whoever changes one
    gives it new ones.
    """
    held = (tensor for module in model.modules() for tensor in tensors_in(vars(module)))
    memo = {id(tensor): tensor.detach().clone() for tensor in held if not tensor.is_leaf}
    if is_causal(model):
        memo |= {id(each): nn.Parameter(each.data, each.requires_grad) for each in model.parameters()}
    try:
        return copy.deepcopy(model, memo)
    except Exception as error:
        raise_if_out_of_memory(error)
        raise InputError(f"The model cannot be copied by copy.deepcopy ({first_line(error)}).") from error


@contextmanager
def restored(modules: Iterable[nn.Module]) -> Iterator[None]:
    """The modules get their present weights back on exit."""
    saved = [(each, each.clone()) for module in modules for each in module.state_dict().values()]
    try:
        yield
    finally:
        for tensor, values in saved:
            tensor.copy_(values)


def bare(model: nn.Module) -> nn.Module:
    """The model inside torch.compile's and DataParallel's wrappers."""
    while True:
        if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def has_plain_weight(layer: nn.Module) -> bool:
    """Whether a change to the layer's weight lasts: a hook may compute it anew for each pass."""
    return "weight" in layer._parameters
