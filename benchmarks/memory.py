"""Peak memory of scoring, each case in a new process, on images of noise."""

import resource
import subprocess
import sys

import numpy as np
import torch
import torchvision

from infoprune import score_units
from infoprune.sources.cifar import ResNet
from infoprune.stages.config.settings import Config
from infoprune.stages.data.rounds import draw_round
from infoprune.stages.workers.process import keep_freed_memory

# The model, the image side, and the numbers of classes and rounds.
CASES = {
    "ResNet-56, 4 rounds": (lambda: ResNet(9, 10, 3), 32, 10, 4),
    "ResNet-56, 40 rounds": (lambda: ResNet(9, 10, 3), 32, 10, 40),
    "ResNet-542 (270 units), 1 round": (lambda: ResNet(90, 10, 3), 32, 10, 1),
    "ResNet-50 at 224, 10 classes": (lambda: torchvision.models.resnet50(num_classes=10), 224, 10, 2),
    "ResNet-50 at 224, 1,000 classes": (torchvision.models.resnet50, 224, 1000, 2),
}


def measure(name: str) -> None:
    keep_freed_memory()
    factory, side, classes, count = CASES[name]
    model, labels, chance = factory(), np.arange(classes).repeat(50), np.random.default_rng(0)
    with torch.no_grad():
        for _ in range(30 if side == 32 else 0):  # Untrained BatchNorm statistics let a deep stream overflow.
            model(torch.randn(4, 3, side, side))
    drawn = (labels[draw_round(labels, Config().round_size, chance)] for _ in range(count))
    score_units(model, ((torch.randn(len(each), 3, side, side), each) for each in drawn), Config().score)
    print(f"{name}: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1])
    else:
        for case in CASES:
            subprocess.run([sys.executable, __file__, case], check=True)
