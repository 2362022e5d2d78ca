"""Test accuracy of the published CIFAR-10 ResNets after pruning. Finished runs are not repeated."""

import statistics
import warnings
from typing import Any

from common import cifar_settings, options_with_out, print_hardware

from infoprune.saved.files import RunFiles
from infoprune.stages import run

SHORT = {"remove": 15, "epochs": 0.35}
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
}

if __name__ == "__main__":
    options = options_with_out(__doc__, list(ROWS), "output/accuracy")
    print_hardware(options.device)
    warnings.filterwarnings("ignore", "The validation images")
    for name in options.parts:
        settings, seeds = ROWS[name]
        settings = cifar_settings(options, settings.get("model", "resnet56")) | settings
        runs = [
            RunFiles(run(out=options.out / f"{name}-{seed}", seed=seed, **settings)).results()
            for seed in range(seeds)
        ]
        test, val = ([getattr(stages[-1], key) for stages in runs] for key in ("test_top1", "val_top1"))
        cut = statistics.mean(1 - stages[-1].macs / stages[0].macs for stages in runs)
        print(
            f"{name}: test {statistics.mean(test):.2f} {test}, "
            f"validation {statistics.mean(val):.2f}, MACs −{cut:.1%}"
        )
