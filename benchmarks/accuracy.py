"""Test accuracy of the published CIFAR-10 ResNets after pruning. Seeds may run in separate processes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import Finished, cifar_parser, cifar_settings, finish, flags_of
from results import record
from workbench import Workbench

import infoprune

NAMES = {"resnet56": "ResNet-56", "resnet20": "ResNet-20"}
SHORT = {"remove": 15, "epochs": 0.35}
SGD = {"remove": 3, "epochs": 3, "optimizer": "sgd"}
LARGE = {"batch_size": 512, "accumulate": 8}


@dataclass(frozen=True)
class Row:
    table: str
    settings: dict[str, Any]
    model: str = "resnet56"


def cut_by(move: str, epochs: float) -> dict[str, Any]:
    """The checkpoint has seen every image, so few are worth holding out."""
    return {"shrink": [move], "cut_macs": 0.56, "epochs": epochs, "precision": "bf16", "val_share": 0.01}


@torch.no_grad()
def training_top1(done: Finished, settings: dict[str, Any]) -> float:
    """On the images that it was retrained on. A model that is too small would fail on these too."""
    feed, model = Workbench(settings).trainer.feed, infoprune.load(done.files.path)
    parts = np.random.default_rng(0).permutation(len(feed))[:5000].reshape(-1, 50)
    right = [model(images).argmax(1) == labels for images, labels in map(feed.batch, parts)]
    return 100 * torch.cat(right).float().mean().item()


ROWS = {
    "refit": Row("cifar", {"remove": 15, "epochs": 0}),
    "short": Row("cifar", SHORT),
    "3-epochs": Row("cifar", {"remove": 15, "epochs": 3}),
    "10-epochs": Row("cifar", {"remove": 15}),
    **{f"{move}-short": Row("cifar_moves", cut_by(move, 0.35)) for move in ("depth", "width", "all")},
    **{f"all-{epochs}-epochs": Row("cifar_moves", cut_by("all", epochs)) for epochs in (18, 30)},
    "random": Row("cifar_rules", SHORT | {"select": "random"}),
    **{
        f"{rule}-{score}": Row("cifar_rules", SHORT | {"select": rule, "score": score})
        for rule in ("ckmeans", "rank")
        for score in ("shannon", "energy", "fisher")
    },
    "shift": Row("cifar_shift", {"remove": 0, "quantize": "shift", "epochs": 3}, "resnet20"),
    "batch-64": Row("cifar_batches", SGD | {"lr": 0.02}, "resnet20"),
    "adascale": Row("cifar_batches", SGD | {"lr": 0.02} | LARGE | {"adascale": True}, "resnet20"),
    "batch-512": Row("cifar_batches", SGD | {"lr": 0.02} | LARGE, "resnet20"),
    "batch-512-linear": Row("cifar_batches", SGD | {"lr": 0.16} | LARGE, "resnet20"),
}

if __name__ == "__main__":
    parser = cifar_parser(__doc__, ROWS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--out", type=Path, default=Path("output/accuracy"))
    options = parser.parse_args()
    for name in options.rows:
        row = ROWS[name]
        for seed in options.seeds:
            settings = cifar_settings(options, row.model) | row.settings | {"seed": seed}
            done = finish(options.out / f"{name}-{seed}", **settings)
            cells = {
                "Model": NAMES[row.model],
                "Flags": flags_of(row.settings),
                "Seed": seed,
                "MACs cut": f"{1 - done.result.macs / done.start.macs:.0%}",
                "Steps": len(done.files.log(done.result.stage)),
                "Minutes": done.minutes,
                "Speed-up": done.result.speedup,
                "Training top-1": training_top1(done, settings) if row.table == "cifar_moves" else None,
                "Test top-1": done.result.test,
            }
            record(row.table, cells, keys=3)
