"""Accuracy against measured speed on the Grocery Store photos. Finished runs are not repeated.

Each model is fine-tuned once, and all of its rows start from that. Only flags differ between rows.
"""

import argparse
import copy
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import torch
from common import method_of, print_hardware, top1
from onnxruntime.quantization import CalibrationMethod, QuantType, quantize_dynamic, quantize_static
from torch import nn

from infoprune.saved.files import RunFiles
from infoprune.saved.records import last_held
from infoprune.stages import run
from infoprune.stages.method import Method
from infoprune.stages.store.stage import Stage
from infoprune.stages.tasks.evaluation import evaluate_file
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
        run(out=start, stop_after="score", rounds=1, train_epochs=options.train_epochs, **settings)
    return settings | {"weights": weights}


def own_row(name: str, options: argparse.Namespace) -> None:
    changes = []
    for seed in range(options.seeds):
        began, out = time.monotonic(), options.out / f"{options.model}-{name}-{seed}"
        settings = settings_of(options) | ROWS[name] | {"minutes": options.minutes}
        results = RunFiles(run(out=out, seed=seed, **settings)).results()
        start, result = results[0], last_held(results)
        changes.append(result.test_top1 - start.test_top1)
        print(
            f"{name}, seed {seed}: {result.speedup:.2f}×, test {start.test_top1:.2f} to "
            f"{result.test_top1:.2f}, in {(time.monotonic() - began) / 60:.0f} minutes",
            flush=True,
        )
    print(f"{name}: {statistics.mean(changes):+.2f} points", flush=True)


def steps_of(options: argparse.Namespace) -> tuple[Method, Stage]:
    return method_of(settings_of(options), Workers(torch.device("cpu")))


def plain_int8_row(options: argparse.Namespace) -> None:
    """ONNX Runtime's quantiser, per channel and in 8 bits, with the settings that do best on validation."""
    (method, stage), folder = steps_of(options), Path(tempfile.mkdtemp())
    stopwatch, source, target = method.target.stopwatch, folder / "float.onnx", folder / "int8.onnx"
    proto = onnx.load_from_string(stopwatch.start.content)
    del proto.graph.value_info[:]
    onnx.save(proto, source)
    chosen = np.random.default_rng(0).permutation(len(method.score.feed))[:128]

    def quantised(calibration: CalibrationMethod | None) -> bytes:
        batches = ({"images": method.score.feed.batch(part)[0].numpy()} for part in np.split(chosen, 16))
        if calibration is None:
            quantize_dynamic(source, target, ["MatMul"], per_channel=True)
        else:
            reader = SimpleNamespace(get_next=lambda: next(batches, None))
            quantize_static(
                source,
                target,
                reader,
                per_channel=True,
                activation_type=QuantType.QUInt8,
                calibrate_method=calibration,
            )
        return target.read_bytes()

    def accuracy(split: str, content: bytes) -> float:
        return evaluate_file(
            content, False, method.measure.task, method.measure.feeds[split], stage.workers, split
        ).metric

    is_convolutional = sum(node.op_type == "Conv" for node in proto.graph.node) > 1
    kinds = [CalibrationMethod.MinMax, CalibrationMethod.Percentile] if is_convolutional else [None]
    best = max(map(quantised, kinds), key=partial(accuracy, "val"))
    speedup = stopwatch.against_start(stopwatch.start._replace(content=best), 2).speedup
    print(f"plain int8: {speedup:.2f}×, test {accuracy('test', best):.2f}", flush=True)


def torch_pruning_row(speedup: float, options: argparse.Namespace) -> None:
    """Every block's inner channels by magnitude, as few as are fast enough, and then our retraining."""
    import torch_pruning

    method, stage = steps_of(options)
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
    model = narrowed(high)
    method.recovery.recover(stage, model, options.peer_epochs)
    before, after = (top1(method, stage, each) for each in (original, model))
    print(f"torch-pruning: {method.target.stopwatch.speedup(model):.2f}×, test {before:.2f} to {after:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument(
        "rows",
        nargs="+",
        choices=[*ROWS, "plain-int8", "torch-pruning-2", "torch-pruning-3", "torch-pruning-4"],
    )
    parser.add_argument("--data", type=Path, required=True, help="holds train.txt, val.txt and test.txt")
    parser.add_argument("--weights", type=Path, help="the fine-tuned model, if you have it already")
    parser.add_argument("--train-epochs", type=float, help="0 fits only a new head")
    parser.add_argument("--peer-epochs", type=float, default=22, help="two more than ours, for the search")
    parser.add_argument("--minutes", type=float, help="a budget for each of our rows")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("output/photos"))
    options = parser.parse_args()
    print_hardware("cpu")
    for row in options.rows:
        if row in ROWS:
            own_row(row, options)
        elif row == "plain-int8":
            plain_int8_row(options)
        else:
            torch_pruning_row(float(row[-1]), options)
