"""Time finished runs against their starting models, with nothing of the product's but `load`."""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch
from torch import nn

import infoprune


@torch.no_grad()
def milliseconds(models: list[nn.Module], images: torch.Tensor, seconds: float = 4) -> list[float]:
    turns: list[list[float]] = []
    while len(turns) < 7 or sum(map(sum, turns)) < seconds:
        turns.append([])
        for model in models:
            start = time.perf_counter()
            model(images)
            turns[-1].append(time.perf_counter() - start)
    return [1000 * statistics.median(times) for times in zip(*turns[2:], strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--batches", nargs="+", type=int, default=[1])
    options = parser.parse_args()
    for folder in options.runs:
        preprocessing = json.loads((folder / "run.json").read_text())["preprocessing"]
        pair = [infoprune.load(folder, 0), infoprune.load(folder)]
        for batch in options.batches:
            before, after = milliseconds(
                pair, torch.randn(batch, len(preprocessing["mean"]), *preprocessing["size"])
            )
            print(f"{folder.name}, batch {batch}: {before:.2f} ms to {after:.2f} ms, {before / after:.2f}×")
