"""Accuracy against measured speed on the Grocery Store photos.

A model is fine-tuned once, and all of its rows start from that. A number in a row's name is its speed-up.
"""

import argparse
from pathlib import Path
from typing import Any

from common import finish, flags_of
from photo_peers import Peers
from results import record

from infoprune.stages import run

MODELS = {  # The name in tables, the source, and the images' side.
    "resnet18": ("ResNet-18", "timm:resnet18.a1_in1k", 160),
    "resnet50": ("ResNet-50", "timm:resnet50.a1_in1k", 160),
    "dinov2": ("DINOv2", "hf:facebook/dinov2-small", 168),
    "mobilenet": ("MobileNetV3", "timm:mobilenetv3_large_100.ra_in1k", 160),
}
ROWS: dict[str, dict[str, Any]] = {
    **{
        f"{move}-{times}": {"shrink": [move], "speedup": times}
        for move in ("all", "depth", "width", "rank", "size")
        for times in (2, 3, 4)
    },
    "int8": {"remove": 0, "quantize": "int8"},
    "deploy": {"preset": "deploy"},
    **{f"deploy-{times}": {"preset": "deploy", "speedup": times} for times in (4, 6, 10)},
}
PEERS = {
    "torch-pruning": "Torch-Pruning",
    "smaller-input": "A smaller input",
    "distilled": "A distilled ResNet-18",
}
TRAINED_PEERS = [f"{peer}-{times}" for peer in PEERS for times in (2, 3, 4)]
COLUMNS = [
    "Model",
    "Method",
    "Seed",
    "Cut",
    "Epochs",
    "Minutes",
    "Speed-up",
    "Validation top-1",
    "Test top-1",
]


def settings_of(model: str, options: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that every row shares. The starting weights are made on first use."""
    _, source, side = MODELS[model]
    splits = {"data": "train.txt", "val": "val.txt", "test": "test.txt"}
    settings = {flag: options.data / name for flag, name in splits.items()} | {"label_column": 2}
    settings |= {"model": source, "image_size": options.image_size or side, "device": "cpu"}
    settings |= {"runtime": "onnx", "latency_threads": 1}
    if options.weights and model == options.model:
        return settings | {"weights": options.weights}
    start = options.out / f"{model}-{settings['image_size']}-start"
    if not (weights := start / "stage_00/model.safetensors").exists():
        run(out=start, stop_after="score", rounds=1, train_epochs=options.train_epochs, **settings)
    return settings | {"weights": weights}


def report(options: argparse.Namespace, method: str, figures: dict[str, Any]) -> None:
    name, _, side = MODELS[options.model]
    names = {"Model": f"{name} at {options.image_size or side}", "Method": method}
    record(options.table, dict.fromkeys(COLUMNS) | names | figures, keys=3)


def own_row(name: str, seed: int, options: argparse.Namespace) -> None:
    flags, settings = ROWS[name], settings_of(options.model, options)
    if options.margins:
        flags, name = flags | {"shrink": [*flags.get("shrink", ["all"]), "margins"]}, f"{name}-margins"
    out = options.out / f"{options.model}-{settings['image_size']}-{name}-{seed}"
    done = finish(out, seed=seed, epochs=options.epochs, minutes=options.minutes, **settings | flags)
    start, result = (
        {"Speed-up": each.speedup, "Validation top-1": each.val, "Test top-1": each.test}
        for each in (done.start, done.result)
    )
    report(options, "The starting model", start)
    work = {"Seed": seed, "Cut": done.cut, "Epochs": done.epochs, "Minutes": done.minutes}
    report(options, flags_of(flags), work | result)


def peer_row(name: str, options: argparse.Namespace) -> None:
    peer, _, times = name.rpartition("-")
    student = [settings_of("resnet18", options)] if peer == "distilled" else []
    peers = Peers(settings_of(options.model, options), options.minutes or 0)
    if name == "plain-int8":
        report(options, "ONNX Runtime's int8", peers.plain_int8())
    else:
        report(options, PEERS[peer], getattr(peers, peer.replace("-", "_"))(float(times), *student))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("rows", nargs="+", choices=[*ROWS, "plain-int8", *TRAINED_PEERS])
    parser.add_argument("--data", type=Path, required=True, help="holds train.txt, val.txt and test.txt")
    parser.add_argument("--margins", action="store_true", help="add that move to our rows")
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--weights", type=Path, help="the fine-tuned model, if you have it already")
    parser.add_argument("--train-epochs", type=float, help="of fine-tuning; 0 fits only a new head")
    parser.add_argument("--epochs", type=float, help="of retraining, for each of our rows")
    parser.add_argument("--minutes", type=float, help="a budget for each row")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--table", default="photos", help="the one that gets the rows")
    parser.add_argument("--out", type=Path, default=Path("output/photos"))
    options = parser.parse_args()
    if not options.minutes and set(options.rows) & set(TRAINED_PEERS):
        parser.error("a peer that trains needs --minutes")
    for row in options.rows:
        if row not in ROWS:
            peer_row(row, options)
            continue
        for seed in options.seeds:
            own_row(row, seed, options)
