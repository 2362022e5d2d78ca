"""Prunes a torchvision segmenter by its mean IoU, on drawn discs that it first learns to find.

For your own work, replace `discs` and `trained_segmenter`.
"""

import torch
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.resnet import BasicBlock, ResNet
from torchvision.models.segmentation.lraspp import LRASPP

import infoprune

CLASSES = 3


def discs(count):
    """Noise with one red or green disc, and each pixel's class."""
    grid = torch.stack(torch.meshgrid(torch.arange(48), torch.arange(48), indexing="ij"))
    inside = (grid - torch.randint(12, 36, (count, 2, 1, 1))).square().sum(1) < 140
    masks = inside * torch.randint(1, CLASSES, (count, 1, 1))
    return TensorDataset(
        functional.one_hot(masks, CLASSES).movedim(3, 1) + 0.5 * torch.randn(count, 3, 48, 48), masks
    )


def mean_iou(model, batches):
    counts = torch.zeros(CLASSES * CLASSES)
    for images, masks in batches:
        pairs = CLASSES * masks + model(images)["out"].argmax(1)
        counts += pairs.flatten().cpu().bincount(minlength=len(counts))
    confusion = counts.view(CLASSES, CLASSES)
    return 100 * (confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())).nanmean()


def loss(model, batch):
    images, masks = batch
    return functional.cross_entropy(model(images)["out"], masks)


def trained_segmenter(batches, epochs):
    backbone = IntermediateLayerGetter(ResNet(BasicBlock, [2, 1, 1, 1]), {"layer1": "low", "layer2": "high"})
    model = LRASPP(backbone, 64, 128, CLASSES, inter_channels=32)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(epochs):
        for batch in batches:
            loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model


if __name__ == "__main__":
    torch.manual_seed(0)
    train, val = DataLoader(discs(64), 4, shuffle=True), DataLoader(discs(32), 4)
    model = trained_segmenter(train, epochs=2)

    task = infoprune.Task(mean_iou, loss, name="mIoU")
    folder = infoprune.stages.run(
        model, train, val=val, task=task, shrink=["depth", "width"], cut_macs=0.5, epochs=2, rounds=2
    )

    with torch.no_grad():
        print(f"mIoU {mean_iou(infoprune.load(folder, model=model), val):.1f}, in {folder}")
