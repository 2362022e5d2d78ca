"""Recording a block as its model calls it, in eval and in training mode."""

import random
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from ..errors import InputError, raise_if_out_of_memory
from ..forward.inputs import Inputs, cloned, map_tensors, rows, tensors_in, varied_pair
from ..forward.outputs import agree, output_for
from .program import Program
from .recording import TELLING_BATCH, UnrecordableError, record_program

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Blocks:
    """The modules at `paths`, of a model that is in eval mode. Each pass over the model is made once."""

    def __init__(self, model: nn.Module, paths: Collection[str], example: Inputs) -> None:
        self.model, self.paths, self.example = model, paths, rows(example, 0, 1)
        self.passes: dict[tuple[bool, int], dict[str, Arguments]] = {}

    def record(
        self, path: str, inline: Collection[str], training: bool, known: Program | None = None
    ) -> Program:
        """Steps into the modules in `inline`. Steps other than the `known` ones are checked here."""
        block, start = self.model.get_submodule(path), len(path) + 1 if path else 0
        inner = {name[start:] for name in inline if name != path}
        given = self._arguments(path, training, 1)
        with self._in_mode(inline, training):
            program = record_program(block, given, inner)
        if program.reads_length:
            given = self._arguments(path, training, TELLING_BATCH)
            with self._in_mode(inline, training):
                program = record_program(block, given, inner)
        if known and repr(program.steps) != repr(known.steps):
            given = self._arguments(path, training, 2)
            with self._in_mode(inline, training):
                _check(block, program, given)
        return program

    def _arguments(self, path: str, training: bool, batch: int) -> Arguments:
        if (training, batch) not in self.passes:
            self.passes[training, batch] = self._run(training, batch)
        found = self.passes[training, batch]
        # In training, a parent may skip a block at random, or want more than an example holds.
        return found[path] if path in found or not training else self._arguments(path, False, batch)

    def _run(self, training: bool, batch: int) -> dict[str, Arguments]:
        found: dict[str, Arguments] = {}

        def keep(path: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
            found[path] = cloned((args, kwargs))

        inputs = map_tensors(lambda each: each[torch.arange(batch) % 2], varied_pair(self.example))
        parents = {
            ".".join(path.split(".")[:depth]) for path in self.paths for depth in range(path.count(".") + 1)
        }
        with ExitStack() as stack, self._in_mode(parents, training), seeded():
            for path in self.paths:
                module = self.model.get_submodule(path)
                stack.enter_context(module.register_forward_pre_hook(partial(keep, path), with_kwargs=True))
            try:
                output_for(self.model, inputs)
            except Exception as error:
                raise_if_out_of_memory(error)
                if not training:
                    raise
        return found

    @contextmanager
    def _in_mode(self, paths: Collection[str], training: bool) -> Iterator[None]:
        """Only these modules change mode: their children would update statistics."""
        modules = [self.model.get_submodule(path) for path in paths]
        for module in modules:
            module.training = training
        try:
            yield
        finally:
            for module in modules:
                module.training = False


@contextmanager
def seeded() -> Iterator[None]:
    state = random.getstate()
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        torch.default_generator.manual_seed(0)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(0)
        try:
            yield
        finally:
            random.setstate(state)


def _check(block: nn.Module, program: Program, given: Arguments) -> None:
    """From one seed, the steps must give the block's own result, and draw as many random numbers."""

    def outcome(run: Callable[[Any, Any], Any]) -> list[torch.Tensor]:
        with seeded():
            return [*tensors_in(run(*cloned(given))), torch.rand(4)]

    own, replayed = outcome(lambda args, kwargs: block.forward(*args, **kwargs)), []
    with suppress(InputError):  # From a guard.
        replayed = outcome(partial(program, block))
    if len(own) != len(replayed) or not all(map(agree, replayed, own)):
        raise UnrecordableError("in training mode, its steps depend on the batch size")
