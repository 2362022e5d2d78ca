"""A tiny residual net for images of stripes, and ways to run it."""

import numpy as np
import torch
from harness import QUICK
from torch import nn
from torch.utils.data import TensorDataset
from torch.utils.flop_counter import FlopCounterMode

from infoprune.runs.records import InputTensor, Signature
from infoprune.stages import run
from infoprune.stages.tasks.classify import Classify
from infoprune.structure.graph import record_graph


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Conv2d(8, 8, 3, 1, 1), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1)

    def forward(self, x):
        return x + self.last(self.norm(self.first(x)).relu())


class Net(nn.Module):
    """`ending` turns the logits, and those of a shallow side head, into what the model returns."""

    def __init__(self, num_classes=3, channels=3, ending=None):
        super().__init__()
        self.stem, self.ending = nn.Conv2d(channels, 8, 3, 2, 1), ending
        self.blocks, self.fc = nn.Sequential(Block(), Block(), Block()), nn.Linear(8, num_classes)

    def forward(self, x):
        early = self.blocks[0](self.stem(x))
        logits = self.fc(self.blocks[2](self.blocks[1](early)).relu().mean((2, 3)))
        return self.ending(logits, self.fc(early.mean((2, 3)))) if self.ending else logits


def net(*args, **options):
    torch.manual_seed(0)
    return Net(*args, **options).eval()


def wrapped(num_classes=3):
    return nn.DataParallel(Net(num_classes))


def compiled(num_classes=3):
    return torch.compile(Net(num_classes))


def four_channels(num_classes=3):
    return Net(num_classes, 4)


def stripes(count, classes=3, channels=3, seed=0):
    """uint8 [count, channels, 12, 12], and labels."""
    chance, labels, (row, column) = (
        np.random.default_rng(seed),
        np.arange(count) % classes,
        np.mgrid[:12, :12],
    )
    angle = (np.pi * labels / classes)[:, None, None]
    wave = np.sin(row * np.cos(angle) + column * np.sin(angle) + chance.uniform(0, 7, (count, 1, 1)))
    pixels = 128 + 60 * wave[:, None] + chance.normal(0, 30, (count, channels, 12, 12))
    return pixels.clip(0, 255).astype(np.uint8), labels


def dataset(count, classes=3, seed=0):
    pixels, labels = stripes(count, classes, seed=seed)
    return TensorDataset(torch.from_numpy(pixels) / 64 - 2, torch.from_numpy(labels))


def prune(model, out, classes=3, **settings):
    data = {"data": dataset(192, classes), "val": dataset(60, classes, 1)}
    return run(model, out=out, **data | QUICK | {"train_epochs": 8, "epochs": 1, "remove": 1} | settings)


def macs_of(model, images):
    with FlopCounterMode(display=False) as counter:
        model(images)
    return counter.get_total_flops() // 2


class Signals(nn.Module):
    """Takes two channels of any number of axes, and perhaps a second input."""

    def __init__(self, conv):
        super().__init__()
        self.stem, self.side, self.head = conv(2, 16, 1), nn.Linear(3, 16), nn.Linear(16, 3)
        self.blocks = nn.ModuleList(
            nn.Sequential(conv(16, 32, 3, padding=1), nn.ReLU(), conv(32, 16, 1)) for _ in range(3)
        )

    def forward(self, signal, facts=None):
        x = self.stem(signal)
        for block in self.blocks:
            x = x + block(x)
        x = x.flatten(2).mean(2)
        return self.head(x if facts is None else x + self.side(facts))


def classify(classes, kind=Classify):
    """The task of a plain linear classifier with these classes."""
    example = torch.zeros(1, 2)
    taken = Signature((InputTensor("input", (2,), "float32"),), by_name=False)
    with torch.random.fork_rng():
        return kind(list(classes), taken, record_graph(nn.Linear(2, len(classes)), example))
