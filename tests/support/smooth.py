"""A residual net with no kinks. Rounding can tip a ReLU's gradient from 0 to 1, which would hide a fault."""

from torch import nn


def layer(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs), nn.SiLU())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = layer(16, 32), nn.Conv2d(32, 16, 3, 1, 1)

    def forward(self, x):
        return x + self.last(self.first(x))


def build(num_classes=10):
    blocks = (Block() for _ in range(6))
    return nn.Sequential(
        layer(1, 16), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, num_classes)
    )
