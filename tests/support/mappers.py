"""Detectors and segmenters, small but with all their kinds of connection. Each takes 64×64 images."""

import torch
from torch import nn
from torch.nn import functional as F
from torchvision.models import detection, mobilenet_v3_small, segmentation
from torchvision.models.densenet import DenseNet
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.fcos import FCOSHead
from torchvision.models.detection.retinanet import RetinaNetHead
from torchvision.models.resnet import BasicBlock
from torchvision.models.segmentation.deeplabv3 import ASPP, DeepLabV3
from torchvision.models.segmentation.fcn import FCNHead
from torchvision.ops import FrozenBatchNorm2d
from torchvision.ops.feature_pyramid_network import LastLevelP6P7
from yolo import conv, tiny_yolo

Getter = segmentation.lraspp.IntermediateLayerGetter


def body(norm=nn.BatchNorm2d):
    def stage(inputs, outputs):
        projection = nn.Sequential(nn.Conv2d(inputs, outputs, 1, 2, bias=False), norm(outputs))
        first = BasicBlock(inputs, outputs, 2, projection, norm_layer=norm)
        return nn.Sequential(first, BasicBlock(outputs, outputs, norm_layer=norm))

    return nn.Sequential(conv(3, 16, 3, 2), stage(16, 16), stage(16, 24), stage(24, 32))


class DensePart(nn.Module):
    def __init__(self, backbone, head):
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, images):
        return self.head(list(self.backbone(images).values()))


def retinanet():
    levels, extra = {"1": "0", "2": "1", "3": "2"}, LastLevelP6P7(24, 24)
    backbone = BackboneWithFPN(body(FrozenBatchNorm2d), levels, [16, 24, 32], 24, extra)
    return DensePart(backbone, RetinaNetHead(24, 2, 3))


def fcos():
    return DensePart(BackboneWithFPN(body(), {"2": "0", "3": "1"}, [24, 32], 64), FCOSHead(64, 1, 3, 2))


def ssdlite():
    whole = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3)
    return DensePart(whole.backbone, whole.head)


def lraspp():
    backbone = Getter(mobilenet_v3_small().features, {"2": "low", "6": "high"})
    return segmentation.LRASPP(backbone, 24, 40, 3, 32)


def deeplab():
    classifier = nn.Sequential(ASPP(32, [1, 2], 24), conv(24, 24, 3), nn.Conv2d(24, 3, 1))
    return DeepLabV3(Getter(body(), {"2": "aux", "3": "out"}), classifier, FCNHead(24, 3))


class UNet(nn.Module):
    """With transposed convolutions, a gate on a skip, a norm over a concatenation, and deep supervision."""

    def __init__(self):
        super().__init__()
        self.fine, self.middle, self.coarse = conv(3, 16, 3), conv(16, 24, 3, 2), conv(24, 32, 3, 2)
        self.up_middle, self.up_fine = nn.ConvTranspose2d(32, 24, 2, 2), nn.ConvTranspose2d(24, 32, 2, 2)
        self.gate, self.norm = nn.Conv2d(24, 1, 1), nn.GroupNorm(12, 48)
        self.join_middle = nn.Sequential(nn.Conv2d(48, 48, 3, padding=1, groups=48), conv(48, 24))
        self.join_fine, self.last = conv(48, 16, 3), nn.Conv2d(16, 3, 1)
        self.aux = nn.Sequential(nn.BatchNorm2d(48), conv(48, 16), nn.Conv2d(16, 3, 1))

    def forward(self, images):
        fine = self.fine(F.avg_pool2d(images, 2))
        middle = self.middle(fine)
        up = self.up_middle(self.coarse(middle))
        both = torch.cat([middle * self.gate(up).sigmoid(), up], 1)
        up = self.up_fine(self.join_middle(both))
        out = self.last(self.join_fine(self.norm(torch.cat([fine, up], 1))))
        return (out, self.aux(both)) if self.training else out


def dense_blocks():
    return nn.Sequential(*DenseNet(16, (2, 2), 16, 2).features, nn.Conv2d(56, 3, 1))


MAPPERS = {"yolo": lambda: tiny_yolo(3), "unet": UNet}
MAPPERS |= {each.__name__: each for each in (retinanet, fcos, ssdlite, lraspp, deeplab, dense_blocks)}
