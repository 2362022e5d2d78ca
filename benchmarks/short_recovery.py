"""Three starting models, each with a deep cut and a short recovery, on which to compare ways to do those."""

import argparse
import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from common import cifar_settings, grocery_splits
from torch import Tensor, nn
from torch.nn import functional
from workbench import Workbench

from infoprune.runs.records import Cut
from infoprune.search.costs import counted_costs
from infoprune.search.landing import with_budget
from infoprune.search.options import Menu, open_effects
from infoprune.stages import run
from infoprune.stages.store.folder import RunFolder
from infoprune.stages.store.stage import Stage
from infoprune.stages.tasks.evaluation import Forward, over_samples
from infoprune.stages.training.distill import Teacher

SAMPLES = {"val": 2000, "test": 5000}  # At most.


class Case(NamedTuple):
    title: str
    shrink: list[str]
    macs_left: float
    steps: int


CASES = {
    "cifar": Case("ResNet-56, CIFAR-10", ["depth"], 0.44, 100),
    "grocery": Case("ResNet-18 at 64, Grocery", ["depth", "width", "rank"], 1 / 3, 82),
    "banking77": Case("MiniLM, Banking77", ["depth", "width", "rank"], 1 / 4, 100),
}


def case_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--checkpoints", type=Path, help="for cifar: holds resnet56-*.th")
    parser.add_argument("--out", type=Path, required=True, help="keeps what is done, for a later call")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    return parser


def settings_of(options: argparse.Namespace) -> dict[str, Any]:
    if options.case == "cifar":
        return cifar_settings(options)
    if options.case == "banking77":
        return {"model": "hf:sentence-transformers/all-MiniLM-L6-v2", "data": options.data, "device": "cpu"}
    photos = grocery_splits(options.data)
    return photos | {"model": "timm:resnet18.a1_in1k", "image_size": 64, "device": "cpu"}


class ShortRecovery:
    """The seed draws the search's samples and the training's batches. The starting model is one for all."""

    def __init__(self, options: argparse.Namespace, seed: int) -> None:
        self.case, self.seed, settings = CASES[options.case], seed, settings_of(options)
        self.out, self.name = options.out, f"{options.case}-{seed}"
        self.bench = bench = Workbench(settings | {"shrink": self.case.shrink})
        if "weights" not in settings:
            start = options.out / f"start-{options.case}"
            if not (start.exists() and RunFolder(start).results()):
                run(out=start, stop_after="score", rounds=1, **settings)
            Stage(0, RunFolder(start), bench.workers).load_weights(bench.original)
        self.original, method = bench.original.eval(), bench.method
        self.cutter = replace(method.cut, seed=seed)
        self.pricing = replace(method.select.price, cutter=self.cutter)
        self.recovery = replace(method.recover, trainer=replace(bench.trainer, seed=seed, keeps_best=False))
        moves = self.pricing.moves_on(self.original)
        self.effects = open_effects(moves, ())
        self.menu = Menu(moves, self.effects, counted_costs(moves["depth"].structure.graph, "macs"))
        self.costs = with_budget(self.menu, self.case.macs_left + 1e-3)

    def recovered(self, name: str, cuts: list[Cut], teacher: Teacher) -> dict[str, float]:
        """Cut, retrain and judge, unless that was done under this name. Returns a table's cells."""
        path, stage = self.out / f"{self.name}-{name}.json", self.bench.stage
        if not path.exists():
            model, trainer = self.cutter(stage, self.original, cuts), self.recovery._informed()
            # The last weights count, so the epochs' own validation can be brief.
            val = replace(trainer.val, split=trainer.val.split.subset(np.arange(32)))
            trainer = replace(trainer, val=val, failure=lambda _: None)
            stage.folder.drop_progress(stage.number)
            epochs = self.case.steps / trainer.steps_per_epoch
            trainer.train(stage, model, self.recovery._schedule(epochs, 1), teacher)
            path.write_text(json.dumps(self.judged(model)))
        return json.loads(path.read_text())

    def judged(self, model: nn.Module) -> dict[str, float]:
        (val, val_top1), (_, test_top1) = (self._logs(model, split) for split in SAMPLES)
        divergence = functional.kl_div(val, self._reference, reduction="batchmean", log_target=True)
        return {"Divergence": float(divergence), "Validation top-1": val_top1, "Test top-1": test_top1}

    @cached_property
    def _reference(self) -> Tensor:
        return self._logs(self.original, "val")[0]

    def _logs(self, model: nn.Module, split: str) -> tuple[Tensor, float]:
        """Return the log-probabilities, and their top-1."""
        feed = self.bench.method.measure.feeds[split]
        chosen = np.sort(np.random.default_rng(0).permutation(len(feed))[: SAMPLES[split]])
        logits = over_samples(
            Forward.of_model(model, feed.example()), feed, chosen, self.bench.workers, split
        )
        right = logits.argmax(1) == feed.labels[chosen]
        return torch.from_numpy(logits).log_softmax(1), 100 * float(right.mean())
