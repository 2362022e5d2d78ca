"""For small images: ResNets (He et al., 2015 and 2016) and DenseNets (Huang et al., 2017)."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return conv


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(inputs, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _conv(width, width, 3), nn.BatchNorm2d(width)
        self.stride, self.padding = stride, (width - inputs) // 2

    def forward(self, x: Tensor) -> Tensor:
        out = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        if self.stride > 1:
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
        return out.add_(x).relu_()


class PreActivationBottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        inner = width // 4
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), _conv(inputs, inner, 1)
        self.bn2, self.conv2 = nn.BatchNorm2d(inner), _conv(inner, inner, 3, stride)
        self.bn3, self.conv3 = nn.BatchNorm2d(inner), _conv(inner, width, 1)
        self.downsample = _conv(inputs, width, 1, stride) if inputs != width else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        out = self.conv1(self.bn1(x).relu_())
        out = self.conv2(self.bn2(out).relu_())
        return self.conv3(self.bn3(out).relu_()).add_(self.downsample(x))


class ResNet(nn.Module):
    def __init__(self, blocks: int, classes: int, channels: int, bottleneck: bool = False) -> None:
        super().__init__()
        block = PreActivationBottleneck if bottleneck else BasicBlock
        widths = (64, 128, 256) if bottleneck else (16, 32, 64)

        def group(inputs: int, width: int, stride: int) -> nn.Sequential:
            return nn.Sequential(
                block(inputs, width, stride), *(block(width, width, 1) for _ in range(blocks - 1))
            )

        self.conv1 = _conv(channels, 16, 3)
        self.bn1 = None if bottleneck else nn.BatchNorm2d(16)
        self.layer1 = group(16, widths[0], 1)
        self.layer2 = group(widths[0], widths[1], 2)
        self.layer3 = group(widths[1], widths[2], 2)
        self.bn = nn.BatchNorm2d(widths[2]) if bottleneck else None
        self.linear = nn.Linear(widths[2], classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv1(x)
        x = self.layer3(self.layer2(self.layer1(self.bn1(x).relu_() if self.bn1 else x)))
        return self.linear((self.bn(x).relu_() if self.bn else x).mean((2, 3)))


def _activated_conv(inputs: int, outputs: int, size: int) -> nn.Sequential:
    layers = {
        "bn": nn.BatchNorm2d(inputs),
        "relu": nn.ReLU(inplace=True),
        "conv": _conv(inputs, outputs, size),
    }
    return nn.Sequential(OrderedDict(layers))


class DenseLayer(nn.Module):
    def __init__(self, inputs: int, growth: int, bottleneck: bool) -> None:
        super().__init__()
        self.reduce = _activated_conv(inputs, 4 * growth, 1) if bottleneck else nn.Identity()
        self.grow = _activated_conv(4 * growth if bottleneck else inputs, growth, 3)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.grow(self.reduce(x))], 1)


class DenseNet(nn.Module):
    """Growth rate 12. With `bottleneck` it is DenseNet-BC, whose transitions halve the channels."""

    def __init__(self, layers: int, classes: int, channels: int, bottleneck: bool = False) -> None:
        super().__init__()
        growth, width = 12, 24
        self.conv1 = _conv(channels, width, 3)
        for group in (1, 2, 3):
            dense = (DenseLayer(width + layer * growth, growth, bottleneck) for layer in range(layers))
            self.add_module(f"dense{group}", nn.Sequential(*dense))
            width += layers * growth
            if group < 3:
                narrower = width // 2 if bottleneck else width
                self.add_module(f"trans{group}", _activated_conv(width, narrower, 1).append(nn.AvgPool2d(2)))
                width = narrower
        self.bn = nn.BatchNorm2d(width)
        self.linear = nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        for name in ("conv1", "dense1", "trans1", "dense2", "trans2", "dense3", "bn"):
            x = self.get_submodule(name)(x)
        return self.linear(x.relu_().mean((2, 3)))


# Each takes the numbers of classes and of image channels.
BUILT_IN: dict[str, Callable[[int, int], nn.Module]] = {
    **{f"resnet{6 * blocks + 2}": partial(ResNet, blocks) for blocks in (3, 5, 7, 9, 18)},
    "resnet164": partial(ResNet, 18, bottleneck=True),
    "densenet40": partial(DenseNet, 12),
    "densenet100": partial(DenseNet, 16, bottleneck=True),
}
