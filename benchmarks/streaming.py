"""Peak memory of a whole run on a DataLoader, by its number of samples. Each case has its own process."""

import argparse
import resource
from concurrent.futures import ProcessPoolExecutor

import torch
from common import scratch
from results import record
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision.models.resnet import BasicBlock

import infoprune

SIDE, CLASSES = 128, 3


class Tinted(Dataset):
    """Noise in which one colour is a little stronger, made as it is read."""

    def __init__(self, seeds: range) -> None:
        self.seeds = seeds

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = torch.rand(3, SIDE, SIDE, generator=torch.Generator().manual_seed(self.seeds[index]))
        image[index % CLASSES] += 0.1
        return image, index % CLASSES


def loss(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def mean_loss(model, batches):
    return torch.stack([loss(model, each) for each in batches]).mean()


def peak(has_task: bool, count: int) -> float:
    torch.manual_seed(0)
    blocks = (BasicBlock(16, 16) for _ in range(3))
    pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = nn.Sequential(nn.Conv2d(3, 16, 8, 8), *blocks, *pooling, nn.Linear(16, CLASSES))
    train, val = DataLoader(Tinted(range(count)), 32, True), DataLoader(Tinted(range(-count // 10, 0)), 32)
    task = infoprune.Task(mean_loss, loss, name="loss", lower_is_better=True) if has_task else "auto"
    infoprune.stages.run(
        model, train, val=val, task=task, remove=1, epochs=1, rounds=2, out=scratch() / "run"
    )
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1000, help="the smaller number")
    count = parser.parse_args().samples
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name, has_task in {"With a `Task`": True, "With none": False}.items():
            few, many = pool.map(peak, [has_task] * 2, [count, 10 * count])
            peaks = {f"{count:,} images, GB": few, f"{10 * count:,} images, GB": many}
            record("streaming", {"Run": name, **peaks, "Ratio": many / few})
