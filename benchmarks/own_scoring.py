"""`score_units` in a user's script: their own ResNet, and none of the command line's allocator settings.

Values do not change the time, so weights and images are random.
"""

import copy
from functools import partial
from timeit import timeit

import numpy as np
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock

from infoprune import score_units

SCORES = ("energy", "fisher", "shannon")
ROUNDS = [(torch.randn(250, 3, 32, 32), torch.arange(250) % 10) for _ in range(8)]


def cifar_resnet(blocks: int) -> nn.Module:
    layers = [nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    for before, width in ((16, 16), (16, 32), (32, 64)):
        stride = width // before
        shortcut = nn.Sequential(nn.Conv2d(before, width, 1, stride, bias=False), nn.BatchNorm2d(width))
        layers.append(BasicBlock(before, width, stride, shortcut if stride > 1 else None))
        layers += [BasicBlock(width, width) for _ in range(blocks - 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)).eval()


@torch.inference_mode()
def forward(model: nn.Module) -> None:
    for images, _ in ROUNDS:
        for part in images.split(50):
            model(part.contiguous(memory_format=torch.channels_last))


if __name__ == "__main__":
    model = cifar_resnet(9)
    tasks = [partial(forward, copy.deepcopy(model).to(memory_format=torch.channels_last))]
    tasks += [partial(score_units, model, ROUNDS, score) for score in SCORES]
    plain, *ours = np.median([[timeit(task, number=1) for task in tasks] for _ in range(3)], 0)
    print(f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads: {plain:.1f} s")
    for score, seconds in zip(SCORES, ours, strict=True):
        print(f"{score}: {seconds / plain:.2f}× a channels-last pass in batches of 50")
