"""Reading or silencing branch outputs while a model runs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..forward.inputs import tensors_in
from .branches import Branch
from .graph import function_name, merge_operands

# Gets a branch, its output and the stream that it joins, before the merge overwrites either.
# What it returns, if anything, is merged in place of the output.
Visitor = Callable[[Branch, Tensor, list[Tensor]], Tensor | None]


@contextmanager
def tapped(
    model: nn.Module, branches: Iterable[Branch], visit: Visitor, zero_spills: bool = False
) -> Iterator[None]:
    tap = _Tap(visit)
    with ExitStack() as stack:
        for branch in branches:
            module = model.get_submodule(branch.site.module)
            if branch.site.merge is None:
                stack.enter_context(module.register_forward_hook(partial(tap.visit_output, branch)))
                continue
            if module not in tap.sites:
                stack.enter_context(module.register_forward_pre_hook(tap.enter, prepend=True))
                stack.enter_context(module.register_forward_hook(tap.leave, always_call=True))
            tap.sites.setdefault(module, {})[branch.site.merge] = branch
            for spill in branch.spills if zero_spills else ():
                tap.zeroed.setdefault((module, spill.merge.merge), set()).add(spill.operand)
        with tap:
            yield


@contextmanager
def masked(model: nn.Module, branches: Iterable[Branch]) -> Iterator[None]:
    """Make the model compute what it would without these branches."""
    branches = list(branches)
    with ExitStack() as stack:
        # Zeroing a dense layer's output would not do: BatchNorm turns zeros into a constant.
        for reader in (reader for branch in branches for reader in branch.readers if not reader.is_norm):
            weight = model.get_parameter(f"{reader.op.module}.weight").detach()
            columns = weight[:, reader.channels.start : reader.channels.stop]
            stack.callback(columns.copy_, columns.clone())
            columns.zero_()
        residual = [branch for branch in branches if not branch.is_dense]
        with tapped(model, residual, lambda _branch, features, _stream: torch.zeros_like(features), True):
            yield


class _Tap(TorchFunctionMode):
    def __init__(self, visit: Visitor) -> None:
        super().__init__()
        self.visit = visit
        self.sites: dict[nn.Module, dict[int, Branch]] = {}
        self.zeroed: dict[tuple[nn.Module, int | None], set[int]] = {}  # Operands of concatenations.
        self.running: list[tuple[nn.Module, int]] = []  # With the merges counted before each began.
        self.merges = 0

    def enter(self, module: nn.Module, _args: Any) -> None:
        self.running.append((module, self.merges))

    def leave(self, _module: nn.Module, _args: Any, _output: Any) -> None:
        self.running.pop()

    def visit_output(self, branch: Branch, _module: nn.Module, args: Any, output: Tensor) -> Tensor | None:
        merges = self.merges  # The visitor's own additions are not the model's.
        running, self.running = self.running, []
        replacement = self.visit(branch, output, list(tensors_in(args)))
        self.merges, self.running = merges, running
        return replacement

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.running and (operands := merge_operands(function_name(func), args)):
            module, before = self.running[-1]
            branch = self.sites[module].get(self.merges - before)
            if zeroed := self.zeroed.get((module, self.merges - before)):
                parts = [torch.zeros_like(part) if n in zeroed else part for n, part in enumerate(operands)]
                args = (parts, *args[1:])
            self.merges += 1
            if branch is not None:
                features = operands.pop(branch.site.operand)
                replacement = self.visit(branch, features, list(operands))
                if replacement is not None:
                    operands.insert(branch.site.operand, replacement)
                    args = (operands, *args[1:]) if branch.is_dense else (*operands, *args[2:])
        return func(*args, **(kwargs or {}))
