"""Ways to take 56% of the MACs from ResNet-56 on CIFAR-10: ours, the published one and Torch-Pruning."""

import argparse
import copy
from functools import partial
from pathlib import Path

import torch
from common import cifar_parser, cifar_settings, finish, flags_of, medians
from results import record
from torch import nn
from workbench import Workbench

from infoprune import load

OWN = {"default": {"remove": 15}, "ped": {"preset": "ped", "remove": 15}}
CHANNEL_SHARE = 9 / 16  # Of each block's inner channels.
TURNS = {1: 200, 64: 9}  # By the batch's size.


def narrowed(original: nn.Module, example: torch.Tensor) -> nn.Module:
    """Drop inner channels by magnitude. The shortcuts pad with zeros, which pins the stream's width."""
    import torch_pruning

    model = copy.deepcopy(original)
    pinned = [
        module
        for name, module in model.named_modules()
        if isinstance(module, (nn.Conv2d, nn.Linear)) and not name.endswith(".conv1")
    ]
    importance = torch_pruning.importance.GroupMagnitudeImportance(p=2)
    torch_pruning.pruner.BasePruner(
        model, example, importance, pruning_ratio=CHANNEL_SHARE, ignored_layers=pinned
    ).step()
    return model


@torch.no_grad()
def report(name: str, epochs: float, top1: float | None, original: nn.Module, model: nn.Module) -> None:
    row = {"Method": name, "Epochs": epochs, "Test top-1": top1}
    for batch, turns in TURNS.items():
        images = torch.randn(batch, 3, 32, 32)
        times = medians(
            {"before": partial(original.eval(), images), "after": partial(model.eval(), images)}, turns
        )
        row[f"Speed-up, batch {batch}"] = times["before"] / times["after"]
    record("cifar_peers", row)


def measure(name: str, options: argparse.Namespace) -> None:
    settings, epochs = cifar_settings(options), options.epochs
    if name in OWN:
        done = finish(options.out / name, epochs=epochs, **settings | OWN[name])
        report(flags_of(OWN[name]), epochs, done.result.test, load(done.files.path, 0), load(done.files.path))
        return
    bench = Workbench(settings | {"optimizer": "sgd", "schedule": "cosine", "distill": False})
    model = narrowed(bench.original, bench.example)
    bench.method.recover.retrain(bench.stage, model, epochs)
    report("Torch-Pruning", epochs, bench.metric(model, "test"), bench.original, model)


if __name__ == "__main__":
    parser = cifar_parser(__doc__, [*OWN, "torch-pruning"])
    parser.add_argument("--epochs", type=float, required=True)
    parser.add_argument("--out", type=Path, default=Path("output/peers"))
    options = parser.parse_args()
    for row in options.rows:
        measure(row, options)
