"""A move, a task, a backend and a source of batches, as another package would write them.

The model has two heads, and each label is a dict with a number, a name and a list of any length.
"""

import io
import json
import os
import signal
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from infoprune.backends.backend import Backend
from infoprune.forward.copying import copied
from infoprune.forward.outputs import Outputs
from infoprune.moves.move import Move, Trial
from infoprune.stages.data.images.arrays import ArrayImages
from infoprune.stages.data.splits import Data, Split
from infoprune.stages.tasks.task import Task


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)

    def forward(self, x):
        return x + self.last(self.first(x).relu())


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.shared, self.deep = nn.Conv2d(1, 8, 3, padding=1), Block(), Block()
        self.ink, self.side = nn.Linear(8, 1), nn.Linear(8, 2)

    def forward(self, images):
        early = self.shared(self.stem(images))
        return {
            "ink": self.ink(early.mean((2, 3))),
            "side": self.side(self.deep(early)[..., :4].mean((2, 3))),
        }


def build():
    return TwoHeads()


class Centre(Move):
    """Keeps only the middle tap of a 3×3 kernel."""

    def candidates(self):
        return {op.module: None for op, layer in self.layers.items() if layer.kernel == (3, 3)}

    def levels(self, name):
        return [1]

    def full_level(self, name):
        return 3

    def effect(self, name, level):
        return {
            op: (replace(layer, kernel=(1, 1)),) for op, layer in self.layers.items() if op.module == name
        }

    @contextmanager
    def tried(self, name, level):
        yield Trial(self.apply({name: level}))

    def apply(self, changes):
        model = copied(self.model)
        for layer in map(model.get_submodule, changes):
            layer.weight = nn.Parameter(layer.weight.detach().sum((2, 3), keepdim=True))
            layer.kernel_size, layer.padding = (1, 1), (0, 0)
        return model


class InkAndSide(Task):
    metric, every_output, columns = "closeness", True, ("ink", "side")
    losses = 0

    def loss(self, output, labels):
        InkAndSide.losses += 1
        if InkAndSide.losses == int(os.environ.get("KILL_AT_LOSS", 0)):
            os.kill(os.getpid(), signal.SIGKILL)
        ink, side = torch.from_numpy(self._wanted(labels)).float().T
        return (output["ink"][:, 0] - ink).square().mean() + nn.functional.cross_entropy(
            output["side"], side.long()
        )

    def distillation_loss(self, output, teacher_output, temperature):
        return sum(nn.functional.mse_loss(output[name], teacher_output[name]) for name in output)

    def answers(self, output, mask):
        return torch.cat([output["ink"], output["side"].softmax(1)[:, 1:]], 1)

    def quality(self, answers, labels):
        return 100 * (1 - abs(answers - self._wanted(labels)).mean(1))

    def predictions(self, output, tokens):
        return [[float(output["ink"]), ["left", "right"][int(output["side"].argmax())]]]

    def _wanted(self, labels):
        return np.array([[each["ink"] + len(each["dots"]) / 10, each["side"] == "right"] for each in labels])


class Traced(Backend):
    title, suffix = "TorchScript", "traced"

    def export(self, model, inputs, metadata, fold=True):
        buffer = io.BytesIO()
        torch.jit.save(torch.jit.trace(model, inputs, strict=False), buffer, metadata)
        return buffer.getvalue()

    def open(self, content, threads):
        module = torch.jit.load(io.BytesIO(content))
        return lambda inputs: Outputs(module(inputs))


def read(source):
    if source.path.suffix != ".sketches":
        return None
    rows = json.loads(source.path.read_text())
    images = ArrayImages(np.array([row.pop("pixels") for row in rows], np.uint8)[:, None])
    return Data([], {source.role: Split.with_targets(images, rows)})


def class_spread(features, labels):
    """An estimator: how far the classes' means lie apart."""
    return float(torch.stack([features[labels == each].mean(0) for each in labels.unique()]).var(0).mean())
