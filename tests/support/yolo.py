"""A small one-stage detector: cross-stage blocks, a pooling pyramid, a two-way neck and three heads."""

import torch
from torch import nn
from torch.nn import functional as F


def conv(inputs, outputs, kernel=1, stride=1):
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.SiLU())


class Residual(nn.Module):
    def __init__(self, width, skips):
        super().__init__()
        self.first, self.second, self.skips = conv(width, width, 3), conv(width, width, 3), skips

    def forward(self, x):
        y = self.second(self.first(x))
        return x + y if self.skips else y


class CrossStage(nn.Module):
    """Half of the channels pass by the blocks, and every block's output is kept."""

    def __init__(self, inputs, outputs, blocks=1, skips=True):
        super().__init__()
        half = outputs // 2
        self.enter = conv(inputs, outputs)
        self.blocks = nn.ModuleList(Residual(half, skips) for _ in range(blocks))
        self.leave = conv((2 + blocks) * half, outputs)

    def forward(self, x):
        passing, working = self.enter(x).chunk(2, dim=1)
        parts = [passing, working]
        for block in self.blocks:
            working = block(working)
            parts.append(working)
        return self.leave(torch.cat(parts, dim=1))


class PoolingPyramid(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.enter, self.leave = conv(width, width // 2), conv(2 * width, width)

    def forward(self, x):
        parts = [self.enter(x)]
        for _ in range(3):
            parts.append(F.max_pool2d(parts[-1], 5, stride=1, padding=2))
        return self.leave(torch.cat(parts, dim=1))


class Head(nn.Module):
    def __init__(self, inputs, width, classes):
        super().__init__()
        self.boxes = nn.Sequential(conv(inputs, width, 3), nn.Conv2d(width, 4, 1))
        self.classes = nn.Sequential(conv(inputs, width, 3), nn.Conv2d(width, classes, 1))

    def forward(self, x):
        return torch.cat([self.boxes(x), self.classes(x)], dim=1)


class Yolo(nn.Module):
    def __init__(self, classes, width):
        super().__init__()
        fine, middle, coarse = 2 * width, 3 * width, 4 * width
        self.stem = nn.Sequential(conv(3, width, 3, 2), conv(width, width, 3, 2))
        self.stage8 = nn.Sequential(conv(width, fine, 3, 2), CrossStage(fine, fine, 2))
        self.stage16 = nn.Sequential(conv(fine, middle, 3, 2), CrossStage(middle, middle))
        self.stage32 = nn.Sequential(
            conv(middle, coarse, 3, 2), CrossStage(coarse, coarse), PoolingPyramid(coarse)
        )
        self.down16 = CrossStage(coarse + middle, middle, skips=False)
        self.down8 = CrossStage(middle + fine, fine, skips=False)
        self.shrink8, self.up16 = conv(fine, fine, 3, 2), CrossStage(fine + middle, middle, skips=False)
        self.shrink16, self.up32 = (
            conv(middle, middle, 3, 2),
            CrossStage(middle + coarse, coarse, skips=False),
        )
        self.heads = nn.ModuleList(Head(each, fine, classes) for each in (fine, middle, coarse))

    def forward(self, images):
        fine = self.stage8(self.stem(images))
        middle = self.stage16(fine)
        coarse = self.stage32(middle)
        middle = self.down16(torch.cat([F.interpolate(coarse, scale_factor=2.0), middle], dim=1))
        fine = self.down8(torch.cat([F.interpolate(middle, scale_factor=2.0), fine], dim=1))
        middle = self.up16(torch.cat([self.shrink8(fine), middle], dim=1))
        coarse = self.up32(torch.cat([self.shrink16(middle), coarse], dim=1))
        return [head(level) for head, level in zip(self.heads, (fine, middle, coarse), strict=True)]


def tiny_yolo(classes, width=16):
    """Takes images with sides in multiples of 32. Gives maps of 4 + `classes` channels at strides 8 to 32."""
    return Yolo(classes, width)
