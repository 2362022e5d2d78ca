"""SmolLM2-135M, taught to answer Banking77's intents in words, and then cut for that job in llama.cpp.

`start` teaches it, `cut` makes the run, and `table` tests and times the uncut and the cut model's files.
Each step keeps its result in --out.
"""

import argparse
import csv
import random
from pathlib import Path

import torch
from common import Finished, finish
from results import record

from infoprune.backends.generation_clock import GenerationClock
from infoprune.forward.inputs import example_of
from infoprune.runs.loading import load_unwrapped
from infoprune.runs.reader import RunFiles
from infoprune.stages import run
from infoprune.stages.config.forms import DEFAULTS
from infoprune.stages.language.comparison import InFile
from infoprune.stages.language.exporting import export_causal_folder
from infoprune.stages.language.serving import to_evaluate
from infoprune.stages.setup.reach import clock_for
from infoprune.stages.steps.config import ServingConfig
from infoprune.stages.tasks.evaluation import evaluate
from infoprune.stages.workers.group import Workers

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


def clock_of(files: RunFiles) -> GenerationClock:
    taken = files.run().preprocessing
    serving = ServingConfig(runtime="llama.cpp", quantize="q8_0", latency_threads=1)
    model = load_unwrapped(files, files.results()[0], None)
    return clock_for(serving, model, example_of(taken), taken)


def cut(options: argparse.Namespace) -> Finished:
    """A run's speed-up counts from the stored type, so its target is a multiple of quantisation's own."""
    if not (folder := options.out / "taught").exists():
        clock = clock_of(RunFiles(options.out / "start"))
        (options.out / "alone").write_text(
            str(clock.against_reference(clock.in_int8(clock.start), 10).speedup)
        )
        export_causal_folder(clock.original, folder)
    speedup = round(options.speedup * float((options.out / "alone").read_text()), 2)
    settings = {
        "shrink": ["all", "vocabulary"],
        "quantize": "q8_0",
        "speedup": speedup,
        "minutes": options.minutes,
    }
    inputs = {"model": f"hf:{folder}", "data": options.out / "data", "device": "cpu", "latency_threads": 1}
    return finish(options.out / "run", **inputs, **settings)


def table(options: argparse.Namespace) -> None:
    """Exact match is that of each file in llama.cpp, on all of the test split."""
    done, workers = cut(options), Workers(torch.device("cpu"))
    clock, given = clock_of(done.files), {"data": str(options.out / "test.csv")}
    last, task, feeds = to_evaluate(done.files, done.result.stage, DEFAULTS, given, workers)
    alone = clock.in_int8(clock.start)
    rows = {
        "q8_0 alone": (alone, clock.original, None),
        "The cut, in q8_0": (alone._replace(content=done.files.served(done.result)), last.model, done),
    }
    for title, (served, model, made) in rows.items():
        row = {"Model": title, "Cut": made and made.cut, "Minutes": made and made.minutes}
        file = InFile(clock.backend.open(served.content, 1), model)
        row["Exact match"] = evaluate(file, task, feeds["test"], workers, title).metric
        row["MB"] = Path(served.content).stat().st_size // 10**6
        timing = clock.time_served([alone, served], 20)
        row |= {"Speed-up": timing.speedup}
        record("narrow_job", row | {"95% interval": "{:.2f} to {:.2f}".format(*timing.interval)})


if __name__ == "__main__":
    steps = {"start": start, "cut": cut, "table": table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="+", choices=steps)
    parser.add_argument("--data", type=Path, required=True, help="holds Banking77's train.csv and test.csv")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--train-epochs", type=float, default=3)
    parser.add_argument("--speedup", type=float, default=3, help="over the uncut model in q8_0")
    parser.add_argument("--minutes", type=float, default=60)
    given = parser.parse_args()
    for step in given.steps:
        steps[step](given)
