"""Accuracy against measured speed on the Grocery Store photos. Finished runs are not repeated.

Each model is fine-tuned once, and all of its rows start from that. Only flags differ between rows.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

from common import print_hardware
from photo_peers import Peers

from infoprune.errors import InputError
from infoprune.runs.reader import RunFiles
from infoprune.runs.records import last_held
from infoprune.stages import run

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
PEERS = [
    "plain-int8",
    *(f"{peer}-{times}" for peer in ("torch-pruning", "smaller-input", "distilled") for times in (2, 3, 4)),
]


def lists_in(folder: Path) -> dict[str, Any]:
    names = {"data": "train", "val": "val", "test": "test"}
    return {flag: folder / f"{name}.txt" for flag, name in names.items()} | {"label_column": 2}


def settings_of(model: str, options: argparse.Namespace) -> dict[str, Any]:
    """Those that every row shares. The starting weights are made on first use."""
    source, side = MODELS[model]
    settings = lists_in(options.data) | {"model": source, "image_size": side}
    settings |= {"runtime": "onnx", "latency_threads": 1}
    start = options.out / f"{model}-start"
    given = options.weights if model == options.model else None
    if not (weights := given or start / "stage_00/model.safetensors").exists():
        run(out=start, stop_after="score", rounds=1, train_epochs=options.train_epochs, **settings)
    return settings | {"weights": weights}


def own_row(name: str, options: argparse.Namespace) -> None:
    changes = []
    for seed in range(options.seeds):
        settings = settings_of(options.model, options) | ROWS[name] | {"minutes": options.minutes}
        began, out = time.monotonic(), options.out / f"{options.model}-{name}-{seed}"
        results = RunFiles(run(out=out, seed=seed, **settings)).results()
        start, result = results[0], last_held(results)
        changes.append(result.test_top1 - start.test_top1)
        print(
            f"{name}, seed {seed}: {result.speedup:.2f}×, validation {start.val_top1:.2f} to "
            f"{result.val_top1:.2f}, test {start.test_top1:.2f} to {result.test_top1:.2f}, "
            f"in {(time.monotonic() - began) / 60:.0f} minutes",
            flush=True,
        )
    print(f"{name}: {statistics.mean(changes):+.2f} points", flush=True)


def peer_row(name: str, options: argparse.Namespace) -> str:
    peer, _, times = name.rpartition("-")
    student = settings_of("resnet18", options) if peer == "distilled" else {}
    peers = Peers(settings_of(options.model, options), options.minutes or 0)
    if name == "plain-int8":
        return peers.plain_int8()
    if peer == "distilled":
        return peers.distilled(student, float(times))
    return (peers.torch_pruning if peer == "torch-pruning" else peers.smaller_input)(float(times))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("rows", nargs="+", choices=[*ROWS, *PEERS])
    parser.add_argument("--data", type=Path, required=True, help="holds train.txt, val.txt and test.txt")
    parser.add_argument("--weights", type=Path, help="the fine-tuned model, if you have it already")
    parser.add_argument("--train-epochs", type=float, help="0 fits only a new head")
    parser.add_argument("--minutes", type=float, help="a budget for each row")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("output/photos"))
    options = parser.parse_args()
    if not options.minutes and set(options.rows) & set(PEERS) - {"plain-int8"}:
        parser.error("a peer that trains needs --minutes")
    print_hardware("cpu")
    for row in options.rows:
        if row in PEERS:
            print(f"{row}: {peer_row(row, options)}", flush=True)
            continue
        try:
            own_row(row, options)
        except InputError as refusal:
            if ROWS[row].get("shrink", "all") == "all":
                raise  # Only one move alone is expected to fall short of the speed.
            print(f"{row}: {refusal}", flush=True)
