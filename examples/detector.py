"""Prunes a torchvision detector by its COCO mAP, on drawn boxes that it first learns to find.

Needs torchmetrics and pycocotools. For your own work, replace `Boxes` and `trained_detector`.
"""

import torch
from torch.utils.data import DataLoader, Dataset
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.fcos import FCOSHead
from torchvision.models.resnet import BasicBlock, ResNet

import infoprune


class Boxes(Dataset):
    """Noise of varying width, with one red or green box."""

    def __init__(self, seeds):
        self.seeds = seeds

    def __len__(self):
        return len(self.seeds)

    def __getitem__(self, index):
        rng = torch.Generator().manual_seed(self.seeds[index])
        left, top, side, colour = (
            torch.randint(*ends, (), generator=rng) for ends in [(0, 30), (0, 30), (20, 34), (0, 2)]
        )
        image = 0.3 * torch.rand(3, 64, 64 + 32 * (index % 8 == 7), generator=rng)
        image[colour, top : top + side, left : left + side] = 1
        return image, {
            "boxes": torch.tensor([[left, top, left + side, top + side]]).float(),
            "labels": colour[None],
        }


def collate(samples):
    return tuple(zip(*samples, strict=True))


def mean_average_precision(model, batches):
    metric = MeanAveragePrecision()
    for images, targets in batches:
        metric.update(model(list(images)), list(targets))
    return 100 * metric.compute()["map"]


def loss(model, batch):
    images, targets = batch
    return model(list(images), list(targets))  # A dict of terms, which are added up.


def trained_detector(batches, epochs):
    body = ResNet(BasicBlock, [2, 1, 1, 1])
    backbone = BackboneWithFPN(body, {"layer1": "0", "layer2": "1"}, [64, 128], 32)
    anchors = AnchorGenerator(((4,), (8,), (16,)), ((1.0,),) * 3)
    head = FCOSHead(32, 1, 2, num_convs=1)
    model = FCOS(backbone, 2, 64, 96, anchor_generator=anchors, head=head, detections_per_img=10)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(batches))
    for _ in range(epochs):
        for batch in batches:
            sum(loss(model, batch).values()).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return model


if __name__ == "__main__":
    torch.manual_seed(0)
    train = DataLoader(Boxes(range(64)), 4, shuffle=True, collate_fn=collate)
    val = DataLoader(Boxes(range(100, 116)), 4, collate_fn=collate)
    model = trained_detector(train, epochs=5)

    task = infoprune.Task(mean_average_precision, loss, name="mAP")
    folder = infoprune.stages.run(
        model, train, val=val, task=task, shrink=["depth", "width"], cut_macs=0.5, epochs=2, rounds=2
    )

    pruned = infoprune.load(folder, model=model)  # A whole detector: a list of images in, boxes out.
    with torch.no_grad():
        print(f"mAP {mean_average_precision(pruned, val):.1f}, in {folder}")
