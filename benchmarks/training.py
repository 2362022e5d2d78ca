"""Retraining ResNet-56 less 15 units, against what one would write by hand."""

import itertools
import json
import os
import statistics
import subprocess
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from common import (
    cifar_method,
    medians,
    parser,
    plain_teacher_of,
    print_hardware,
    seconds,
    teacher_of,
    train_steps,
)
from torch import Tensor, nn
from torch.nn import functional
from torchvision import datasets, transforms

from infoprune import remove_units
from infoprune.stages.method import Method
from infoprune.stages.workers.group import joined

STEPS = 40
REMOVED = [f"layer{group}.{block}" for group in (1, 2, 3) for block in (1, 2, 4, 6, 7)]


def student(method: Method) -> nn.Module:
    return remove_units(method.original, REMOVED, method.example)


def by_hand(model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]], device: torch.device) -> None:
    optimizer = torch.optim.SGD(
        model.train().parameters(), 0.001, 0.9, weight_decay=5e-4, nesterov=True, fused=True
    )
    for images, labels in itertools.islice(batches, STEPS):
        functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
        optimizer.step()
        optimizer.zero_grad()


def loop(arguments: Namespace) -> None:
    method, stage = cifar_method(arguments)
    device, size, preprocessing = (
        stage.workers.device,
        method.recovery.trainer.settings.batch_size,
        method.score.feed.preprocessing,
    )
    steps = [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    transform = transforms.Compose([*steps, transforms.Normalize(preprocessing.mean, preprocessing.std)])
    loader = torch.utils.data.DataLoader(
        datasets.ImageFolder(arguments.data / "train", transform), size, shuffle=True
    )
    images, labels = next(iter(loader))
    resident = itertools.repeat((images.to(device, memory_format=torch.channels_last), labels.to(device)))
    tasks = {
        "ours": partial(train_steps, method, stage, student(method), "sgd", None, STEPS),
        "plain": partial(by_hand, student(method), loader, device),
        "bare": partial(by_hand, student(method).to(memory_format=torch.channels_last), resident, device),
    }
    times = medians(tasks, 5)
    print(
        f"{STEPS * size / times['ours']:.0f} images/s: {times['plain'] / times['ours']:.2f}× the plain loop, "
        f"{times['bare'] / times['ours']:.2f}× the bare step"
    )


def distillation(arguments: Namespace) -> None:
    """Both teachers give the same targets, so accuracy after equal steps is the same."""
    method, stage = cifar_method(arguments)
    teachers = {"ours": teacher_of(method), "straightforward": plain_teacher_of(method), "no teacher": None}
    times = medians(
        {
            name: partial(train_steps, method, stage, student(method), "muon", each, 10)
            for name, each in teachers.items()
        },
        9,
    )
    print(
        f"{10 * method.recovery.trainer.settings.batch_size / times['ours']:.0f} images/s: "
        f"{times['straightforward'] / times['ours']:.2f}× as fast"
    )


def profile(arguments: Namespace) -> None:
    method, stage = cifar_method(arguments)
    teacher = teacher_of(method)
    for name, optimizer, each in (("retraining", "sgd", None), ("distillation", "muon", teacher)):
        model = student(method)
        train_steps(method, stage, model, optimizer, each, 2)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as recorded:
            whole = seconds(partial(train_steps, method, stage, model, optimizer, each, 20))
        shares = Counter({op.key: op.self_cpu_time_total / 1e6 / whole for op in recorded.key_averages()})
        print(f"{name}:", ", ".join(f"{op} {share:.0%}" for op, share in shares.most_common(7)))


def one_group(arguments: Namespace) -> None:
    """What each worker of the `workers` part runs."""
    with joined(arguments.device, 600) as group:
        method, stage = cifar_method(arguments, group)
        model = student(method)
        train_steps(method, stage, model, "sgd", None, 2)
        images, labels = method.score.feed.batch(
            np.arange(method.recovery.trainer.settings.batch_size // group.count)
        )
        resident = itertools.repeat((images.contiguous(memory_format=torch.channels_last), labels))
        alone = student(method).to(memory_format=torch.channels_last)
        times = {
            "scoring": seconds(partial(method.score, stage, method.original)),
            "retraining": seconds(partial(train_steps, method, stage, model, "sgd", None, STEPS)),
            "bare steps that exchange nothing": seconds(partial(by_hand, alone, resident, group.device)),
        }
        if group.is_first:
            print(json.dumps(times))


def workers(arguments: Namespace) -> None:
    def measure(count: int) -> dict[str, float]:
        launcher = [
            "-m",
            "torch.distributed.run",
            "--nproc-per-node",
            str(count),
            "--master-addr",
            "127.0.0.1",
        ]
        options = [f"--{name}={getattr(arguments, name)}" for name in ("data", "checkpoints", "device")]
        command = [sys.executable, *launcher, __file__, "one-group", *options]
        environment = os.environ | {
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "TORCH_CPP_LOG_LEVEL": "ERROR",
        }
        return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)

    turns = [[measure(count) for count in (1, 2)] for _ in range(3)]
    for work in turns[0][0]:
        one, two = (statistics.median(turn[index][work] for turn in turns) for index in (0, 1))
        print(f"{work}: {one:.2f} s on one worker, {two:.2f} s on two: {one / two:.2f}×")


PARTS = {"loop": loop, "distillation": distillation, "workers": workers, "profile": profile}

if __name__ == "__main__":
    options = parser(__doc__, list(PARTS)).parse_args()
    if options.parts == ["one-group"]:
        one_group(options)
    else:
        print_hardware(options.device)
        for part in options.parts:
            PARTS[part](options)
