"""Stage 0 until validation stops improving, against a fixed number of epochs."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from common import flags_of, grocery_splits, seconds
from results import record

from infoprune.runs.reader import RunFiles
from infoprune.stages import run


def cases(data: Path) -> dict[str, tuple[str, int, dict[str, Any]]]:
    """Each with its title, its fewest epochs and its settings."""
    return {
        "banking77": (
            "MiniLM, Banking77",
            3,
            {"model": "hf:sentence-transformers/all-MiniLM-L6-v2", "data": data},
        ),
        "grocery": (
            "ResNet-18 at 96, Grocery",
            6,
            {"model": "timm:resnet18.a1_in1k", "image_size": 96} | grocery_splits(data),
        ),
    }


def measure(case: str, data: Path, out: Path) -> None:
    title, fewest, settings = cases(data)[case]
    for name, flags in {"open": {}, "fixed": {"train_epochs": fewest}}.items():
        folder, rest = out / f"{case}-{name}", {"stop_after": "score", "rounds": 1, "device": "cpu"}
        minutes = seconds(partial(run, out=folder, **settings | flags | rest)) / 60
        first = RunFiles(folder).results()[0]
        row = {"Model": title, "Stage 0": flags_of(flags) if flags else "The default", "Epochs": first.epochs}
        record(
            "start",
            row | {"Minutes": minutes, "Validation top-1": first.val, "Test top-1": first.test},
            keys=2,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases(Path()))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    measure(**vars(parser.parse_args()))
