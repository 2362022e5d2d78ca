"""BCCD's boxes, a torchvision FCOS on a pretrained ResNet-18 for them, its loss and its COCO mAP."""

import contextlib
import io
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import timm
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics.detection import MeanAveragePrecision
from torchvision import tv_tensors
from torchvision.io import decode_image
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOS
from torchvision.ops import FeaturePyramidNetwork
from torchvision.transforms import v2

CLASSES = ["RBC", "WBC", "Platelets"]
SIZE = 192, 256
PYRAMID_WIDTH = 64
Batch = tuple[list[Tensor], list[dict[str, Tensor]]]


class Cells(Dataset):
    def __init__(self, folder: Path, split: str) -> None:
        names = (folder / "ImageSets" / "Main" / f"{split}.txt").read_text().split()
        self.samples = [v2.Resize(SIZE)(self._read(folder, name)) for name in names]
        flips = [v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()] if split == "train" else []
        self.transform = v2.Compose([*flips, v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()])

    @staticmethod
    def _read(folder: Path, name: str) -> tuple[Tensor, dict[str, Tensor]]:
        image = tv_tensors.Image(decode_image(folder / "JPEGImages" / f"{name}.jpg"))
        cells = ElementTree.parse(folder / "Annotations" / f"{name}.xml").findall("object")
        edges = "xmin", "ymin", "xmax", "ymax"
        boxes = torch.tensor([[float(cell.findtext(f"bndbox/{edge}")) for edge in edges] for cell in cells])
        labels = torch.tensor([CLASSES.index(cell.findtext("name")) for cell in cells])
        real = (boxes[:, 2:] > boxes[:, :2]).all(1)  # A few boxes are single points.
        boxes = tv_tensors.BoundingBoxes(boxes[real], format="XYXY", canvas_size=image.shape[1:])
        return image, {"boxes": boxes, "labels": labels[real]}

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        return self.transform(self.samples[index])


def collate(samples: list[tuple[Tensor, dict[str, Tensor]]]) -> Batch:
    return [image for image, _ in samples], [target for _, target in samples]


def loader(folder: Path, split: str) -> DataLoader:
    return DataLoader(Cells(folder, split), 4, shuffle=split == "train", collate_fn=collate)


class Backbone(nn.Module):
    out_channels = PYRAMID_WIDTH

    def __init__(self, pretrained: bool) -> None:
        super().__init__()
        self.body = timm.create_model(
            "resnet18.a1_in1k", pretrained, features_only=True, out_indices=(2, 3, 4)
        )
        self.fpn = FeaturePyramidNetwork(self.body.feature_info.channels(), PYRAMID_WIDTH)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.fpn(OrderedDict((str(level), each) for level, each in enumerate(self.body(images))))


def detector(pretrained: bool = False) -> FCOS:
    anchors = AnchorGenerator(((8,), (16,), (32,)), ((1.0,),) * 3)
    return FCOS(Backbone(pretrained), len(CLASSES), *SIZE, anchor_generator=anchors)


def loss(model: nn.Module, batch: Batch) -> Tensor:
    return sum(model(*batch).values())


@torch.no_grad()
def coco_map(model: nn.Module, batches: Iterable[Batch]) -> float:
    """In points, averaged over the overlaps from 0.5 to 0.95, by pycocotools."""
    metric = MeanAveragePrecision(backend="pycocotools")
    model.eval()
    for images, targets in batches:
        metric.update(model(images), targets)
    with contextlib.redirect_stdout(io.StringIO()):
        return 100 * float(metric.compute()["map"])


def train(
    model: nn.Module, batches: DataLoader, epochs: int, rate: float, step_loss: Callable = loss
) -> Iterator[int]:
    """Run AdamW, with a warm-up and a cosine decay, and stop by after each epoch."""
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, epochs * len(batches), pct_start=0.08, cycle_momentum=False
    )
    for epoch in range(epochs):
        for batch in batches:
            step_loss(model.train(), batch).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        yield epoch


def train_start(folder: Path, epochs: int) -> dict[str, Any]:
    """Train the starting detector. Its validation mAP, every other epoch, shows if it has levelled off."""
    torch.manual_seed(0)
    model, val, began, history = detector(pretrained=True), loader(folder, "val"), time.process_time(), []
    for epoch in train(model, loader(folder, "train"), epochs, 1e-3):
        if epoch % 2:
            history.append(coco_map(model, val))
            print(f"Epoch {epoch + 1}: {history[-1]:.1f}, {time.process_time() - began:.0f} s", flush=True)
    weights = {name: each.contiguous() for name, each in model.state_dict().items()}
    return {"weights": weights, "history": history, "cpu_seconds": time.process_time() - began}
