"""What a step of retraining and a stage's scoring cost, against the bare work.

The student has half the units. Weights do not change those times, so no model is fine-tuned first.
"""

import argparse
import copy
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import grocery_splits, medians
from results import record
from torch import nn
from torch.nn import functional
from workbench import Workbench

from infoprune import remove_units
from infoprune.forward.frozen import to_fastest_layout
from infoprune.forward.inputs import chunks, in_layout
from infoprune.forward.kernels import FastLinear
from infoprune.forward.logits import Logits
from infoprune.forward.padding import by_length
from infoprune.stages.data.rounds import draw_round
from infoprune.stages.training.optimizers import Schedule
from infoprune.stages.workers.seeds import Draw, generator

STEPS = 4  # In each turn.


def settings_of(options: argparse.Namespace, case: str) -> tuple[str, dict[str, Any]]:
    if case == "cifar":
        return "ResNet-56, CIFAR-10", {"model": "resnet56", "data": options.cifar, "train_epochs": 0}
    if case == "banking77":
        return "MiniLM, Banking77", {
            "model": "hf:sentence-transformers/all-MiniLM-L6-v2",
            "data": options.texts,
        }
    data = grocery_splits(options.photos)
    return "ResNet-18 at 128, Grocery", {"model": "timm:resnet18.a1_in1k", "image_size": 128} | data


def student(bench: Workbench) -> nn.Module:
    units = bench.method.score.units
    removed = units[len(units) // 2 :] if bench.trainer.reads_texts else units[1::2]
    return remove_units(bench.original, removed, bench.example)


def steps(bench: Workbench, stack: ExitStack) -> Callable[[], None]:
    """Make a task of a few steps, with their reading. The teacher knows a text from the first epoch."""
    trainer, teacher = bench.trainer, bench.teacher()
    schedule = Schedule(1, trainer.task.recipe.optimizer, 1e-5)
    stepper, layout = stack.enter_context(trainer.stepping(student(bench), schedule, teacher, bench.workers))
    batches = trainer.batches(1)
    stream = trainer.stream(replace(batches, blends="zoom" in batches.augment), bench.workers, layout)
    usual, running = batches.usual_steps()[0], stream.of(range(10**6))

    def take() -> None:
        for _ in range(STEPS):
            stepper(stream.of(range(usual, usual + 1)) if trainer.reads_texts else running, stream.shares, 1)

    take()
    return take


def bare_steps(bench: Workbench) -> Callable[[], None]:
    """Make a task of as many steps of SGD on the labels, with one resident batch and no dropout."""
    trainer, model = bench.trainer, student(bench).train(not bench.trainer.reads_texts)
    for table in (each for each in model.modules() if isinstance(each, nn.Embedding)):
        table.requires_grad_(False)
    batches, layout = trainer.batches(1), to_fastest_layout(model, bench.example)
    usual = batches.usual_steps()[0]
    inputs, labels = next(trainer.stream(batches, bench.workers, layout).of(range(usual, usual + 1)))
    optimizer = torch.optim.SGD(model.parameters(), 1e-5, 0.9, fused=True)

    def take() -> None:
        for _ in range(STEPS):
            functional.cross_entropy(Logits(model, False)(inputs), labels).backward()
            optimizer.step()
            optimizer.zero_grad()

    take()
    return take


def scoring(bench: Workbench, turns: int) -> float:
    """Time a stage's scoring, with its set-up and reading, against the fastest plain pass over as many."""
    score, model = bench.method.score, copy.deepcopy(bench.original).eval()
    layout, rounds = to_fastest_layout(model, bench.example), []
    for number in range(score.settings.rounds):
        rng = generator(score.seed, Draw.ROUND, bench.stage.number, number)
        rounds.append(
            by_length(*score.feed.batch(draw_round(score.feed.labels, score.settings.round_size, rng)))[0]
        )

    @torch.inference_mode()
    def plain(size: int, count: int | None = None) -> None:
        with FastLinear() if bench.trainer.reads_texts else nullcontext():
            for part in (part for inputs in rounds[:count] for part in chunks(inputs, size)):
                Logits(model, False)(in_layout(part, layout))

    def scored() -> None:
        bench.stage.folder.drop_progress(bench.stage.number)
        score._scored(bench.stage, bench.original)

    trial = medians({size: partial(plain, size, 1) for size in (8, 32)}, 1)
    times = medians({"plain": partial(plain, min(trial, key=trial.__getitem__)), "scored": scored}, turns)
    return times["scored"] / times["plain"]


def overheads(options: argparse.Namespace, case: str, stack: ExitStack) -> None:
    title, settings = settings_of(options, case)
    bench = Workbench(settings | {"precision": "fp32"})
    times = medians({"bare": bare_steps(bench), "ours": steps(bench, stack)}, options.turns)
    row = {
        "Model": title,
        "Step's time ratio": times["ours"] / times["bare"],
        "Scoring's time ratio": scoring(bench, options.scoring_turns),
    }
    record("recovery", row)


def bf16(options: argparse.Namespace, stack: ExitStack) -> None:
    settings = settings_of(options, "grocery")[1] | {"image_size": 160}
    tasks = {each: steps(Workbench(settings | {"precision": each}), stack) for each in ("auto", "fp32")}
    times = medians(tasks, options.turns)
    row = {"Work": "Distilling ResNet-18 with `--precision auto`", "Against": "`--precision fp32`"}
    record("bf16", row | {"Turns": options.turns, "Speed-up": times["fp32"] / times["auto"]})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", choices=["cifar", "grocery", "banking77", "bf16"])
    parser.add_argument("--cifar", type=Path, help="holds train/ and test/")
    parser.add_argument("--photos", type=Path, help="Grocery's folder")
    parser.add_argument("--texts", type=Path, help="a labelled table, or a folder of them")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--scoring-turns", type=int, default=3)
    options = parser.parse_args()
    for row in options.rows:
        with ExitStack() as stack:
            bf16(options, stack) if row == "bf16" else overheads(options, row, stack)
