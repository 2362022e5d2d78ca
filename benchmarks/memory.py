"""Peak memory of scoring, on images of noise. Each case has a process of its own."""

import argparse
import resource
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import common  # noqa: F401  It sets the allocator as the command line does.
import torch
import torchvision
from results import record

from infoprune import score_units
from infoprune.sources.cifar import ResNet

ROUND_SIZE = 200
CASES = {  # The name in the table, the model, the images' side, and the number of rounds.
    "resnet56": ("ResNet-56", lambda: ResNet(9, 10, 3), 32, 4),
    "resnet542": ("ResNet-542, with 10× the units", lambda: ResNet(90, 10, 3), 32, 1),
    "resnet50": ("ResNet-50 at 224 pixels", lambda: torchvision.models.resnet50(num_classes=10), 224, 2),
}


def measure(case: str) -> dict[str, Any]:
    name, factory, side, count = CASES[case]
    model, labels = factory(), torch.arange(ROUND_SIZE) % 10
    with torch.no_grad():
        for _ in range(30 if side == 32 else 0):  # Untrained BatchNorm statistics let a deep stream overflow.
            model(torch.randn(4, 3, side, side))
    score_units(model, ((torch.randn(ROUND_SIZE, 3, side, side), labels) for _ in range(count)), "shannon")
    return {"Model": name, "Peak, GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for row in pool.map(measure, parser.parse_args().cases):
            record("memory", row)
