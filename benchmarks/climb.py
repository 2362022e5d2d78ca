"""The climb under a budget: where its time goes, and its pick against one cut to the same speed.

python benchmarks/climb.py climb score single table --case cifar --out OUT --cifar DIR --checkpoints DIR

`climb` makes the run OUT/CASE, and `single` makes OUT/CASE-single with the infoprune that `--earlier` holds.
Neither sees the test split. `score` adds its answers to each stage's evidence, which `picking.py` resamples.
`table` times both results anew.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
from pathlib import Path
from typing import Any

from common import fine_tuned, flags_of, grocery_splits
from results import record
from workbench import Workbench

import infoprune
from infoprune.stages.data.images.preprocessing import taken_by
from infoprune.stages.judge.evidence import EVIDENCE, evidence_of
from infoprune.stages.store.encoding import encoded
from infoprune.stages.store.folder import RunFolder
from infoprune.stages.store.stage import ENDED_AT, STEP_SECONDS
from infoprune.stages.tasks.evaluation import evaluate

SHARED = {"device": "cpu", "latency_threads": 1, "batch_size": 32}
DEPLOY = {"shrink": ["all"], "runtime": "onnx", "quantize": "int8"}  # The preset, less its --max-drop.
# Gives the minutes that the call took, less the imports.
TIMED_RUN = """
import json, sys, time
from infoprune.stages import run, session
from infoprune.stages.workers.process import keep_freed_memory
keep_freed_memory()
began = time.monotonic()
run(**json.loads(sys.argv[1]))
print((time.monotonic() - began) / 60)
"""


def listed(path: Path, header: list[str], rows: list[list[str]]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def cifar(options: argparse.Namespace) -> dict[str, Any]:
    """The checkpoint has seen every training image, so validation comes from the published test split."""
    train, test = (sorted((options.cifar / name).glob("*/*.png")) for name in ("train", "test"))
    train, test = random.Random(0).sample(train, 10_000), random.Random(0).sample(test, 5000)
    settings = {"model": "resnet56", "weights": next(options.checkpoints.glob("resnet56-*.th"))}
    for name, paths in {"data": train, "val": test[:1000], "test": test[1000:]}.items():
        rows = [[str(each), each.parent.name] for each in paths]
        settings[name] = listed(options.out / f"cifar-{name}.csv", ["image", "label"], rows)
    return settings


def banking77(options: argparse.Namespace) -> dict[str, Any]:
    settings = {
        "model": "hf:sentence-transformers/all-MiniLM-L6-v2",
        "data": options.banking77 / "train.csv",
        "test": options.banking77 / "test.csv",
        "device": "cpu",
    }
    return fine_tuned(options.out / "banking77-start", settings) | {"shrink": ["all"]}


def grocery(options: argparse.Namespace) -> dict[str, Any]:
    settings = {"model": "timm:resnet18.a1_in1k", "image_size": 96, "device": "cpu"}
    return fine_tuned(options.out / "grocery-start", settings | grocery_splits(options.grocery)) | DEPLOY


CASES = {
    "cifar": ("ResNet-56, CIFAR-10", cifar),
    "banking77": ("MiniLM, Banking77", banking77),
    "grocery": ("ResNet-18 at 96, Grocery, in int8", grocery),
}


class Case:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, (self.name, settings) = options, CASES[options.case]
        self.settings = SHARED | settings(options)
        self.own, self.other = (RunFolder(options.out / f"{options.case}{each}") for each in ("", "-single"))

    def climb(self) -> None:
        self._run(self.own, {}, max_drop=self.options.max_drop)

    def single(self) -> None:
        speedup = self.own.results()[self.own.own_result_stage()].speedup
        self._run(self.other, {"PYTHONPATH": str(self.options.earlier)}, speedup=round(speedup, 2))

    def score(self) -> None:
        bench = Workbench(self.settings)
        task, test = bench.trainer.task, bench.method.measure.feeds["test"]
        for folder in (each for each in (self.own, self.other) if each.exists()):
            for stage in range(len(folder.results())) if folder is self.own else [folder.own_result_stage()]:
                if "test_quality" not in (arrays := folder.arrays(stage, EVIDENCE)):
                    model = infoprune.load(folder.path, stage)
                    feed = test.at(taken_by(model, test.preprocessing))
                    if (result := folder.results()[stage]).int8:
                        model = bench.method.measure.speed.quantise.forward(folder.read(stage, result.file))
                    found = {"test": evaluate(model, task, feed, bench.workers, f"Stage {stage}")}
                    folder.add(stage, encoded({EVIDENCE: arrays | evidence_of(found, {"test": feed})}))

    def table(self) -> None:
        bench = Workbench(self.settings)
        for folder, method in (self.own, "The climb"), (self.other, "One cut, by release 0.1"):
            if not folder.exists():
                continue
            stages, picked = folder.results(), folder.own_result_stage()
            minutes = float(folder.path.with_suffix(".minutes").read_text())
            first, *later = (folder.manifest(each.stage).timings for each in stages)
            trained = sum(each.get(name, 0) for each in later for name in (STEP_SECONDS, "seconds of faking"))
            start, end = (
                float(each.arrays(stage, EVIDENCE)["test_quality"].mean())
                for each, stage in ((self.own, 0), (folder, picked))
            )
            served = bench.clock.serve(infoprune.load(folder.path, picked))
            if stages[picked].int8:
                served = served._replace(content=folder.read(picked, stages[picked].file))
            config = folder.run().config
            row = {
                "Model": self.name,
                "Method": method,
                "With": flags_of(
                    {name: config[name] for name in ("max_drop", "speedup", "minutes") if config[name]}
                ),
                "Minutes": minutes,
                "Stages": len(later),
                "In training steps": f"{trained / (60 * minutes - first[ENDED_AT]):.0%}" if trained else None,
                "Speed-up": bench.clock.against_reference(served, 5).speedup,
                "Test top-1 before": start,
                "Test top-1": end,
            }
            record("climb", row, keys=2)

    def _run(self, folder: RunFolder, environment: dict[str, str], **target: float) -> None:
        if folder.exists():
            sys.exit(f"{folder.path} exists, and a resumed run would not show its time. Delete it.")
        settings = (
            self.settings | target | {"test": None, "out": folder.path, "minutes": self.options.minutes}
        )
        words = [sys.executable, "-P", "-c", TIMED_RUN, json.dumps(settings, default=str)]
        done = subprocess.run(
            words, env=os.environ | environment, check=True, stdout=subprocess.PIPE, text=True
        )
        folder.path.with_suffix(".minutes").write_text(done.stdout.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="+", choices=["climb", "single", "score", "table"])
    parser.add_argument("--case", choices=CASES, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--max-drop", type=float, default=1)
    parser.add_argument("--earlier", type=Path, help="where the release before the climb is installed")
    for name in (*CASES, "checkpoints"):
        parser.add_argument(f"--{name}", type=Path, help="its folder")
    options = parser.parse_args()
    case = Case(options)
    for work in options.work:
        getattr(case, work)()


if __name__ == "__main__":
    main()
