"""SmolLM2-135M, taught to answer Banking77's intents in words, and then cut for that job in llama.cpp.

`start` teaches it, `cut` makes the run, and `table` tests and times the uncut and the cut model's files.
Each step keeps its result in --out.
"""

import argparse
import csv
import random
from pathlib import Path

from infoprune.stages import run

MODEL, HELD_OUT = "HuggingFaceTB/SmolLM2-135M", 800


def write_data(options: argparse.Namespace) -> None:
    """The runs see no test data, so it lies beside their folder."""
    rows = {}
    for name in ("train", "test"):
        with (options.data / f"{name}.csv").open(encoding="utf-8", newline="") as file:
            rows[name] = [(text, label.replace("_", " ")) for text, label in list(csv.reader(file))[1:]]
    random.Random(0).shuffle(train := rows["train"])
    (options.out / "data").mkdir(parents=True, exist_ok=True)
    for name, own in {
        "data/train": train[HELD_OUT:],
        "data/val": train[:HELD_OUT],
        "test": rows["test"],
    }.items():
        with (options.out / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("prompt", "answer"), *own])


def start(options: argparse.Namespace) -> Path:
    write_data(options)
    settings = {"train_epochs": options.train_epochs, "stop_after": "score", "device": "cpu"}
    return run(out=options.out / "start", model=f"hf:{MODEL}", data=options.out / "data", **settings)


if __name__ == "__main__":
    steps = {"start": start}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="+", choices=steps)
    parser.add_argument("--data", type=Path, required=True, help="holds Banking77's train.csv and test.csv")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--train-epochs", type=float, default=3)
    given = parser.parse_args()
    for step in given.steps:
        steps[step](given)
