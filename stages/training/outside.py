"""Another run's starting model as the teacher. It reads the same samples in its own way."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from infoprune.forward.inputs import Inputs, chunks, example_of, in_layout
from infoprune.forward.kernels import FastLinear
from infoprune.runs.records import Preprocessing, Run

from ..data.feed import Feed, Order
from ..data.texts.tokens import Tokens
from ..tasks.evaluation import Forward

_CACHED_BYTES = 2**30


class Taught(NamedTuple):
    """A batch's labels, with the teacher's output for it."""

    labels: Any
    output: Tensor


@dataclass
class OutsideTeacher:
    run: Run  # With the preprocessing for the student's data.
    model: nn.Module
    tokenizer: Any
    columns: list[int] | slice  # Of its output, in the student's order.
    device: torch.device
    cache: dict[object, Tensor] = field(default_factory=dict)
    room: int = _CACHED_BYTES

    @property
    def example(self) -> Inputs:
        return example_of(self.run.preprocessing, self.device)

    @cached_property
    def forward(self) -> Forward:
        own = Forward.of_model(self.model, self.example)
        return own._replace(output=lambda inputs: own.output(inputs)[:, self.columns])

    def feed_for(self, feed: Feed) -> Feed:
        """The student's samples and labels, as the teacher takes them."""
        taken, samples = self.run.preprocessing, feed.split.samples
        if isinstance(taken, Preprocessing):
            return replace(feed.at(taken), loader_workers=0)
        if isinstance(samples, Tokens):
            samples = Tokens(samples.texts, self.tokenizer, taken)
        reader, split = samples.open(taken, feed.cache, feed.device), replace(feed.split, samples=samples)
        return replace(feed, split=split, reader=reader, preprocessing=taken, loader_workers=0)

    def output(self, feed: Feed, order: Order, autocast: torch.dtype | None) -> Tensor:
        """For a training batch from the teacher's `feed`. Batches come again, so each is computed once."""
        drawn = b"".join(
            each.tobytes() for each in (order.positions, order.moves, order.views) if each is not None
        )
        key = (drawn, order.blend, None if feed.lengths is not None else order.key)
        if (found := self.cache.get(key)) is None:
            output, chunk, layout = self.forward
            reader = None if order.views is None else feed.with_margin
            inputs, _ = next(feed.batches([order], layout, reader))
            with torch.no_grad(), FastLinear(), torch.autocast(self.device.type, autocast, bool(autocast)):
                parts = [output(in_layout(each, layout)) for each in chunks(inputs, chunk)]
            found = torch.cat(parts).float().cpu()
            self.room -= found.nbytes + len(drawn)
            if self.room >= 0:
                self.cache[key] = found
        return found.to(self.device)


def on_grid_of(teacher: Feed, student: Feed, order: Order) -> Order:
    """A shift counts in pixels, so it grows with the image."""
    if order.moves is None or not (teacher.image_size and student.image_size):
        return order
    scale = [*np.divide(teacher.image_size, student.image_size), 1]
    return order._replace(moves=(order.moves * scale).round().astype(order.moves.dtype))
