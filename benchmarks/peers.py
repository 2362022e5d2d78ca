"""The published method and Torch-Pruning, at the MACs and wall time of infoprune's 3 epochs.

`budget` times each method's choice and its training step, and stores the epochs that fit.
"""

import copy
import json
from argparse import Namespace
from functools import partial

import torch
import torch_pruning
from common import (
    cifar_method,
    cifar_settings,
    medians,
    options_with_out,
    print_hardware,
    seconds,
    teacher_of,
    top1,
    train_steps,
)
from latency import milliseconds
from torch import nn

from infoprune import remove_units
from infoprune.runs.reader import RunFiles
from infoprune.stages import run
from infoprune.stages.method import Method
from infoprune.stages.store.stage import Stage
from infoprune.structure.graph import record_graph

UNITS, EPOCHS = 15, 3
CHANNEL_SHARE = 9 / 16  # Of each block's inner channels: the same 56% of the MACs.
TIMED_STEPS = 12
FINE_TUNING = {"optimizer": "sgd", "schedule": "cosine", "distill": False}


def shallower(method: Method, stage: Stage) -> nn.Module:
    names = method.select.units_to_remove(stage, method.original, method.score(stage, method.original), [])
    return remove_units(method.original, names, method.example)


def narrower(method: Method, _stage: Stage) -> nn.Module:
    """The shortcuts pad with zeros, which pins the stream's width, so only inner channels can go."""
    model = copy.deepcopy(method.original)
    inner = [module for name, module in model.named_modules() if name.endswith(".conv1")]
    pinned = [
        each for each in model.modules() if isinstance(each, (nn.Conv2d, nn.Linear)) and each not in inner
    ]
    importance = torch_pruning.importance.GroupMagnitudeImportance(p=2)
    torch_pruning.pruner.BasePruner(
        model, method.example, importance, pruning_ratio=CHANNEL_SHARE, ignored_layers=pinned
    ).step()
    return model


def budget(arguments: Namespace) -> None:
    methods = {
        "infoprune": (cifar_method(arguments, remove=UNITS), shallower),
        "ped": (cifar_method(arguments, remove=UNITS, preset="ped"), shallower),
        "torch-pruning": (cifar_method(arguments, **FINE_TUNING), narrower),
    }
    choosing, tasks, models = {}, {}, []
    for name, ((method, stage), prune) in methods.items():
        choosing[name] = seconds(lambda cut=prune, given=(method, stage): models.append(cut(*given)))
        teacher = teacher_of(method) if method.recovery.trainer.settings.distill else None
        for steps in (2, 2 + TIMED_STEPS):  # The difference leaves the set-up out.
            tasks[name, steps] = partial(
                train_steps,
                method,
                stage,
                models[-1],
                method.recovery.trainer.settings.optimizer,
                teacher,
                steps,
            )
    times, per_epoch = (
        medians(tasks, 3),
        len(method.score.feed) // method.recovery.trainer.settings.batch_size,
    )
    epoch = {
        name: (times[name, 2 + TIMED_STEPS] - times[name, 2]) * per_epoch / TIMED_STEPS for name in methods
    }
    total = choosing["infoprune"] + EPOCHS * epoch["infoprune"]
    epochs = {name: round((total - choosing[name]) / epoch[name], 2) for name in methods}
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "budget.json").write_text(json.dumps(epochs))
    print(f"Epochs that fit in {total / 60:.1f} minutes: {epochs}")


def epochs_of(name: str, arguments: Namespace) -> float:
    return json.loads((arguments.out / "budget.json").read_text())[name]


def ped(arguments: Namespace) -> None:
    settings = {"preset": "ped", "remove": UNITS, "epochs": epochs_of("ped", arguments)}
    first, *_, last = RunFiles(
        run(out=arguments.out / "ped", **cifar_settings(arguments), **settings)
    ).results()
    print(f"ped: test {last.test_top1:.2f}, MACs −{1 - last.macs / first.macs:.1%}")


def by_width(arguments: Namespace) -> None:
    method, stage = cifar_method(arguments, **FINE_TUNING)
    model = narrower(method, stage)
    method.recovery.recover(stage, model, epochs_of("torch-pruning", arguments))
    accuracy = top1(method, stage, model)
    cut = 1 - record_graph(model, method.example).macs / method.recovery.structure.graph.macs
    print(f"torch-pruning: test {accuracy:.2f}, MACs −{cut:.1%}")


def width_latency(arguments: Namespace) -> None:
    """Timed as `latency.py` times a run folder. Training does not change the shapes."""
    method, stage = cifar_method(arguments)
    pair = [method.original.cpu(), narrower(method, stage).cpu()]
    for batch in (1, 64):
        before, after = milliseconds(pair, torch.randn(batch, *method.example.shape[1:]))
        print(f"torch-pruning, batch {batch}: {before:.2f} ms to {after:.2f} ms, {before / after:.2f}×")


PARTS = {"budget": budget, "ped": ped, "torch-pruning": by_width, "width-latency": width_latency}

if __name__ == "__main__":
    options = options_with_out(__doc__, list(PARTS), "output/peers")
    print_hardware(options.device)
    for part in options.parts:
        PARTS[part](options)
