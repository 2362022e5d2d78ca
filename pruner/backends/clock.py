"""Timing models as they will be served, in turns with the starting one."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import RunError
from ..forward.inputs import Inputs, first_tensor, map_tensors
from ..forward.modes import measuring
from ..forward.resizing import as_taken, resized
from ..structure.layers import Layer
from . import BACKENDS
from .backend import Backend
from .timing import Timing, in_turns

DECISION_SECONDS = 1.0  # Spent timing each cut that a speed-up target considers.
_SMALLEST_SET = 2**18


class Served(NamedTuple):
    content: Any  # As the backend exported it.
    inputs: Inputs  # A batch that it takes.

    @property
    def at_hand(self) -> Inputs:
        """A file takes its inputs from the host. Fetching them from the run's GPU is not its time."""
        return map_tensors(Tensor.cpu, self.inputs) if isinstance(self.content, bytes) else self.inputs


@dataclass(frozen=True)
class Clock:
    original: nn.Module
    example: Inputs
    runtime: str = "torch"
    batch: int = 1
    threads: int | None = None  # None leaves that to the runtime.
    int8: bool = False  # Whether cut models are served in int8, where that is faster.
    quantisation: str = field(default="int8", kw_only=True)  # What `int8` stands for.
    teacher: "Clock | None" = field(default=None, kw_only=True)  # The same clock, for another original.

    @cached_property
    def backend(self) -> Backend:
        return BACKENDS[self.runtime]()

    @property
    def conditions(self) -> str:
        """What a stored timing holds for, of all that may change in a run."""
        return f"batch {self.batch}" + (f" in {self.quantisation}" if self.int8 else "")

    @cached_property
    def start(self) -> Served:
        """The original, exported on first use, which is after stage 0 has its weights."""
        return self.serve(self.original)

    @property
    def reference(self) -> Served:
        """What speed-ups count against."""
        return (self.teacher or self).start

    def with_teacher(self, model: nn.Module, example: Inputs) -> Self:
        return replace(self, teacher=replace(self, original=model, example=example))

    def in_runtime(self, runtime: str) -> Self:
        return replace(self, runtime=runtime, teacher=self.teacher and self.teacher.in_runtime(runtime))

    def serve(self, model: nn.Module) -> Served:
        inputs = self.batch_like(as_taken(model, self.example))
        with measuring(model):
            return Served(self.backend.export(model, inputs, {}), inputs)

    def serve_file(self, content: Any, size: Sequence[int] | None) -> Served:
        """A stage's own file. It takes images of this `size`, if a cut has changed that."""
        inputs = as_taken(self.original, self.example)
        if size:
            inputs = map_tensors(
                lambda each: resized(each, (size[0], size[1])) if each.ndim == 4 else each, inputs
            )
        return Served(content, self.batch_like(inputs))

    def in_int8(self, served: Served) -> Served:
        return served._replace(content=self.backend.quantised(served.content, self.quantisation))

    def against_reference(self, served: Served, seconds: float = DECISION_SECONDS) -> Timing:
        return self.time_served([self.reference, served], seconds)

    def forms(self, model: nn.Module) -> list[Served]:
        """In float; and then in int8, if that is asked for."""
        served = self.serve(model)
        return [served, self.in_int8(served)] if self.int8 else [served]

    def int8_alone(self) -> float:
        """The uncut model's speed-up in int8, or 1 if the quantiser cannot take it."""
        try:
            return self.against_reference(self.in_int8(self.start), DECISION_SECONDS / 2).speedup
        except RunError:
            return 1.0

    def time_served(self, served: Sequence[Served], seconds: float) -> Timing:
        with self._running(), ExitStack() as stack:
            for each in served:
                if isinstance(each.content, nn.Module):
                    stack.enter_context(measuring(each.content))
            tasks = [partial(self.backend.open(each.content, self.threads), each.at_hand) for each in served]
            return in_turns(tasks, seconds)

    def time_layers(self, layers: Sequence[Layer], params: int, int8: bool) -> list[float]:
        """Milliseconds for each. They are timed in sets with about this many weights, as a model has."""
        sets = np.cumsum([layer.params for layer in layers]) // max(params, _SMALLEST_SET)
        conditions = self.batch, self.threads, first_tensor(self.example).device, int8
        with self._running():
            return [
                ms
                for _, members in groupby(zip(sets, layers, strict=True), itemgetter(0))
                for ms in self.backend.time_layers([layer for _, layer in members], *conditions)
            ]

    def batch_like(self, example: Inputs) -> Inputs:
        return map_tensors(lambda each: each[:1].expand(self.batch, *each.shape[1:]).contiguous(), example)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with ExitStack() as stack, torch.no_grad():
            if torch.are_deterministic_algorithms_enabled():  # Nobody serves with those kernels.
                lenient = torch.is_deterministic_algorithms_warn_only_enabled()
                stack.callback(torch.use_deterministic_algorithms, True, warn_only=lenient)
                torch.use_deterministic_algorithms(False)
            if self.threads:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self.threads)
            yield
