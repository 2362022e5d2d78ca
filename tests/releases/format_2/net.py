"""The architecture of the image runs beside this file."""

from torch import nn


class Block(nn.Sequential):
    def __init__(self):
        inner = nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()
        super().__init__(*inner, nn.Conv2d(32, 16, 1))

    def forward(self, x):
        return x + super().forward(x)


def build(num_classes=3):
    ending = nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, num_classes)
    return nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), Block(), Block(), Block(), *ending)
