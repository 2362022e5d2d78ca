"""Changes to how a model runs, each undone on exit."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn


def batch_norms(model: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    return [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]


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
    norms = batch_norms(model)
    before = [(norm.training, norm.track_running_stats) for norm in norms]
    for norm in norms:
        norm.training, norm.track_running_stats = True, False
    try:
        yield
    finally:
        for norm, state in zip(norms, before, strict=True):
            norm.training, norm.track_running_stats = state


@contextmanager
def head_inputs(model: nn.Module, head: str | None) -> Iterator[list[Tensor]]:
    """A list that gains the head's input in each forward pass. With no head, it stays empty."""
    seen: list[Tensor] = []
    with ExitStack() as hooks:
        if head:
            layer = model.get_submodule(head)
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, args: seen.append(args[0])))
        yield seen
