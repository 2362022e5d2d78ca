"""The published method and Torch-Pruning, at the MACs and wall time of infoprune's 3 epochs.

`budget` times each method's choice and its training step, and stores the epochs that fit.
"""

import copy
import json
from argparse import Namespace
from functools import partial

import torch
import torch_pruning
from common import cifar_job, cifar_settings, medians, options_with_out, print_hardware, seconds, train_steps
from latency import milliseconds
from torch import nn

from infoprune import remove_units
from infoprune.runfiles import RunFiles
from infoprune.stages import run
from infoprune.stages.choosing import score, select
from infoprune.stages.evaluation import predict
from infoprune.stages.job import Job
from infoprune.stages.recovery import recover
from infoprune.stages.training.distill import Teacher
from infoprune.structure.graph import record_graph

UNITS, EPOCHS = 15, 3
CHANNEL_SHARE = 9 / 16  # Of each block's inner channels: the same 56% of the MACs.
TIMED_STEPS = 12
FINE_TUNING = {"optimizer": "sgd", "schedule": "cosine", "distill": False}


def shallower(job: Job) -> nn.Module:
    names = select(job, 1, job.original, score(job, 1, job.original), [])
    return remove_units(job.original, names, job.example)


def narrower(job: Job) -> nn.Module:
    """The shortcuts pad with zeros, which pins the stream's width, so only inner channels can go."""
    model = copy.deepcopy(job.original)
    inner = [module for name, module in model.named_modules() if name.endswith(".conv1")]
    pinned = [
        each for each in model.modules() if isinstance(each, (nn.Conv2d, nn.Linear)) and each not in inner
    ]
    importance = torch_pruning.importance.GroupMagnitudeImportance(p=2)
    torch_pruning.pruner.BasePruner(
        model, job.example, importance, pruning_ratio=CHANNEL_SHARE, ignored_layers=pinned
    ).step()
    return model


def budget(arguments: Namespace) -> None:
    methods = {
        "infoprune": (cifar_job(arguments, remove=UNITS), shallower),
        "ped": (cifar_job(arguments, remove=UNITS, preset="ped"), shallower),
        "torch-pruning": (cifar_job(arguments, **FINE_TUNING), narrower),
    }
    choosing, tasks, models = {}, {}, []
    for name, (job, prune) in methods.items():
        choosing[name] = seconds(lambda job=job, prune=prune: models.append(prune(job)))
        teacher = Teacher(job.original, job.structure, job.example) if job.config.distill else None
        for steps in (2, 2 + TIMED_STEPS):  # The difference leaves the set-up out.
            tasks[name, steps] = partial(train_steps, job, models[-1], job.config.optimizer, teacher, steps)
    times, per_epoch = medians(tasks, 3), len(job.feeds["train"]) // job.config.batch_size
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
    print(f"ped: test {last['test_top1']:.2f}, MACs −{1 - last['macs'] / first['macs']:.1%}")


def by_width(arguments: Namespace) -> None:
    job = cifar_job(arguments, **FINE_TUNING)
    model = narrower(job)
    recover(job, 1, model, epochs_of("torch-pruning", arguments))
    top1 = predict(model, job.feeds["test"], job.workers, "Testing").top1
    cut = 1 - record_graph(model, job.example).macs / job.structure.graph.macs
    print(f"torch-pruning: test {top1:.2f}, MACs −{cut:.1%}")


def width_latency(arguments: Namespace) -> None:
    """Timed as `latency.py` times a run folder. Training does not change the shapes."""
    job = cifar_job(arguments)
    pair = [job.original.cpu(), narrower(job).cpu()]
    for batch in (1, 64):
        before, after = milliseconds(pair, torch.randn(batch, *job.example.shape[1:]))
        print(f"torch-pruning, batch {batch}: {before:.2f} ms to {after:.2f} ms, {before / after:.2f}×")


PARTS = {"budget": budget, "ped": ped, "torch-pruning": by_width, "width-latency": width_latency}

if __name__ == "__main__":
    options = options_with_out(__doc__, list(PARTS), "output/peers")
    print_hardware(options.device)
    for part in options.parts:
        PARTS[part](options)
