"""Accuracy against measured speed on the Grocery Store photos. Finished runs are not repeated.

Each model is fine-tuned once, and all of its rows start from that. Only flags differ between rows.
"""

import argparse
import copy
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from common import print_hardware, top1
from torch import nn

from infoprune.saved.files import RunFiles
from infoprune.saved.records import last_held
from infoprune.stages import run
from infoprune.stages.config.parsing import make_config
from infoprune.stages.setup.assembly import assemble
from infoprune.stages.store.stage import Stage
from infoprune.stages.workers.group import Workers

MODELS = {
    "resnet18": ("timm:resnet18.a1_in1k", 160),
    "resnet50": ("timm:resnet50.a1_in1k", 160),
    "dinov2": ("hf:facebook/dinov2-small", 168),
    "mobilenet": ("timm:mobilenetv3_large_100.ra_in1k", 160),
}
ROWS: dict[str, dict[str, Any]] = {
    **{
        f"{move}-{times}": {"shrink": move, "speedup": times}
        for move in ("all", "depth", "width", "rank", "size")
        for times in (2, 3, 4)
    },
    "int8": {"remove": 0, "quantize": "int8"},
    "deploy": {"preset": "deploy"},
    "deploy-6": {"preset": "deploy", "speedup": 6},
    "deploy-10": {"preset": "deploy", "speedup": 10},
}


def settings_of(options: argparse.Namespace) -> dict[str, Any]:
    """Those that every row shares. The starting weights are made on first use."""
    source, side = MODELS[options.model]
    lists = {
        flag: options.data / f"{name}.txt"
        for flag, name in (("data", "train"), ("val", "val"), ("test", "test"))
    }
    settings = lists | {
        "model": source,
        "image_size": side,
        "label_column": 2,
        "runtime": "onnx",
        "latency_threads": 1,
    }
    start = options.out / f"{options.model}-start"
    if not (weights := options.weights or start / "stage_00/model.safetensors").exists():
        run(out=start, stop_after="score", train_epochs=options.train_epochs, **settings)
    return settings | {"weights": weights}


def own_row(name: str, options: argparse.Namespace) -> None:
    changes = []
    for seed in range(options.seeds):
        began, out = time.monotonic(), options.out / f"{options.model}-{name}-{seed}"
        results = RunFiles(run(out=out, seed=seed, **settings_of(options), **ROWS[name])).results()
        start, result = results[0], last_held(results)
        changes.append(result.test_top1 - start.test_top1)
        print(
            f"{name}, seed {seed}: {result.speedup:.2f}×, test {start.test_top1:.2f} to "
            f"{result.test_top1:.2f}, in {(time.monotonic() - began) / 60:.0f} minutes",
            flush=True,
        )
    print(f"{name}: {statistics.mean(changes):+.2f} points", flush=True)


def torch_pruning_row(speedup: float, options: argparse.Namespace) -> None:
    """Every block's inner channels by magnitude, as few as are fast enough, and then our retraining."""
    import torch_pruning

    config, workers = (
        make_config(settings_of(options) | {"out": tempfile.mkdtemp()}),
        Workers(torch.device("cpu")),
    )
    folder, _, method = assemble(config, {}, workers)
    original, structure = method.original, method.recovery.structure
    layers = [
        sorted((op for op in each.ops if op.macs), key=lambda op: op.index)
        for each in structure.branches.values()
    ]
    inner = {op.module for each in layers for op in each[:-1]}
    pinned = [
        each
        for path, each in original.named_modules()
        if isinstance(each, (nn.Conv2d, nn.Linear)) and path not in inner
    ]

    def narrowed(ratio: float) -> nn.Module:
        model, fixed = copy.deepcopy((original, pinned))
        importance = torch_pruning.importance.GroupMagnitudeImportance(p=2)
        torch_pruning.pruner.BasePruner(
            model, method.example, importance, pruning_ratio=ratio, ignored_layers=fixed, round_to=16
        ).step()
        return model

    low, high = 0.0, 0.95
    for _ in range(6):
        middle = (low + high) / 2
        low, high = (
            (low, middle) if method.target.stopwatch.speedup(narrowed(middle)) >= speedup else (middle, high)
        )
    model, stage = narrowed(high), Stage(1, folder, workers)
    method.recovery.recover(stage, model, options.peer_epochs)
    before, after = (top1(method, stage, each) for each in (original, model))
    print(f"torch-pruning: {method.target.stopwatch.speedup(model):.2f}×, test {before:.2f} to {after:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument(
        "rows", nargs="+", choices=[*ROWS, "torch-pruning-2", "torch-pruning-3", "torch-pruning-4"]
    )
    parser.add_argument("--data", type=Path, required=True, help="holds train.txt, val.txt and test.txt")
    parser.add_argument("--weights", type=Path, help="the fine-tuned model, if you have it already")
    parser.add_argument("--train-epochs", type=float, help="0 fits only a new head")
    parser.add_argument("--peer-epochs", type=float, default=22, help="two more than ours, for the search")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("output/photos"))
    options = parser.parse_args()
    print_hardware("cpu")
    for row in options.rows:
        if row in ROWS:
            own_row(row, options)
        else:
            torch_pruning_row(float(row[-1]), options)
