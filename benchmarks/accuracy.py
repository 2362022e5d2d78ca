"""Test accuracy of the published CIFAR-10 ResNets after pruning. Finished runs are not repeated."""

import statistics
import warnings
from typing import Any

from common import cifar_settings, options_with_out, print_hardware

from infoprune.runs.reader import RunFiles
from infoprune.stages import run

SHORT = {"remove": 15, "epochs": 0.35}
SGD = {"model": "resnet20", "remove": 3, "epochs": 3, "optimizer": "sgd", "lr": 0.02, "batch_size": 64}
LARGE = SGD | {"batch_size": 512, "accumulate": 8}
# Settings other than the defaults, and the number of seeds.
ROWS: dict[str, tuple[dict[str, Any], int]] = {
    "refit": ({"remove": 15, "epochs": 0}, 1),
    "short": (SHORT, 3),
    "3-epochs": ({"remove": 15, "epochs": 3}, 1),
    "10-epochs": ({"remove": 15}, 1),
    "20-units": ({"remove": 20}, 1),
    "random": (SHORT | {"select": "random"}, 5),
    **{
        f"{rule}-{score}": (SHORT | {"select": rule, "score": score}, 3 if rule == "ckmeans" else 1)
        for rule in ("greedy", "ckmeans", "rank")
        for score in ("energy", "fisher", "shannon")
        if (rule, score) != ("greedy", "shannon")
    },
    "3-stages": (SHORT | {"stages": 3}, 1),
    "speedup": ({"speedup": 2, "epochs": 0.35}, 1),
    "all-moves": ({"shrink": "all", "cut_macs": 0.56}, 1),
    "all-moves-3": ({"shrink": "all", "cut_macs": 0.56, "epochs": 3}, 1),
    "shift": ({"model": "resnet20", "remove": 0, "quantize": "shift", "epochs": 3}, 1),
    "resnet20": ({"model": "resnet20", "remove": 3, "epochs": 3}, 1),
    "batch-64": (SGD, 1),
    "adascale": (LARGE | {"adascale": True}, 1),
    "batch-512": (LARGE, 1),
    "batch-512-linear": (LARGE | {"lr": 8 * SGD["lr"]}, 1),
}

if __name__ == "__main__":
    options = options_with_out(__doc__, list(ROWS), "output/accuracy")
    print_hardware(options.device)
    warnings.filterwarnings("ignore", "The validation images")
    for name in options.parts:
        settings, seeds = ROWS[name]
        settings = cifar_settings(options, settings.get("model", "resnet56")) | settings
        folders = [
            RunFiles(run(out=options.out / f"{name}-{seed}", seed=seed, **settings)) for seed in range(seeds)
        ]
        runs = [folder.results() for folder in folders]
        steps = len(folders[0].log(1)) if folders[0].has(1, "train_log.csv") else 0
        test, val = ([getattr(stages[-1], key) for stages in runs] for key in ("test_top1", "val_top1"))
        cut = statistics.mean(1 - stages[-1].macs / stages[0].macs for stages in runs)
        print(
            f"{name}: test {statistics.mean(test):.2f} {test}, "
            f"validation {statistics.mean(val):.2f}, MACs −{cut:.1%}, {steps} steps in the first stage"
        )
