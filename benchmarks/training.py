"""Retraining ResNet-56 less 15 units, against what one would write by hand."""

import itertools
import json
import os
import statistics
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterable
from functools import partial

import torch
from common import cifar_parser, cifar_settings, medians, seconds
from results import record
from torch import Tensor, nn
from torch.nn import functional
from torchvision import datasets, transforms
from workbench import Workbench

from infoprune import remove_units
from infoprune.stages.workers.group import joined

REMOVED = [f"layer{group}.{block}" for group in (1, 2, 3) for block in (1, 2, 4, 6, 7)]


def student(bench: Workbench) -> nn.Module:
    return remove_units(bench.original, REMOVED, bench.example)


def report(work: str, against: str, turns: int, speedup: float) -> None:
    record("training", {"Work": work, "Against": against, "Turns": turns, "Speed-up": speedup}, keys=2)


def by_hand(model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]], steps: int) -> None:
    parameters = model.train().parameters()
    optimizer = torch.optim.SGD(parameters, 0.001, 0.9, weight_decay=5e-4, nesterov=True, fused=True)
    for images, labels in itertools.islice(batches, steps):
        functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()


def loop(options: Namespace) -> None:
    bench, turns = Workbench(cifar_settings(options) | {"augment": "crop-flip"}), options.turns or 5
    views = [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    folder = datasets.ImageFolder(options.data / "train", transforms.Compose([*views, normalise]))
    loader = torch.utils.data.DataLoader(folder, bench.trainer.settings.batch_size, shuffle=True)
    images, labels = next(iter(loader))
    resident = itertools.repeat((images.to(memory_format=torch.channels_last), labels))
    baselines = {
        "`ImageFolder`, PIL and the default memory format": partial(
            by_hand, student(bench), loader, options.steps
        ),
        "Bare steps on one resident batch": partial(
            by_hand, student(bench).to(memory_format=torch.channels_last), resident, options.steps
        ),
    }
    times = medians(
        {"ours": partial(bench.train, student(bench), "sgd", None, options.steps)} | baselines, turns
    )
    for name in baselines:
        report("SGD, with no teacher", name, turns, times[name] / times["ours"])


def distillation(options: Namespace) -> None:
    """Both teachers give the same targets, so accuracy after equal steps is the same."""
    bench, turns, steps = Workbench(cifar_settings(options)), options.turns or 9, max(1, options.steps // 4)
    teachers = {"ours": bench.teacher(), "plain": bench.plain_teacher()}
    tasks = {
        name: partial(bench.train, student(bench), "muon", each, steps) for name, each in teachers.items()
    }
    times = medians(tasks, turns)
    report("Distillation", "A channels-last teacher in every step", turns, times["plain"] / times["ours"])


def one_worker(options: Namespace) -> None:
    """Time what each worker of the `workers` row does."""
    with joined("cpu", 600) as group:
        bench = Workbench(cifar_settings(options), group)
        model = student(bench)
        bench.train(model, "sgd", None, 2)
        times = {
            "Scoring": seconds(partial(bench.method.score, bench.stage, bench.original)),
            "Retraining": seconds(partial(bench.train, model, "sgd", None, options.steps)),
        }
        if group.is_first:
            print(json.dumps(times))


def workers(options: Namespace) -> None:
    def measure(count: int) -> dict[str, float]:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={count}", "--master-addr=127.0.0.1"]
        flags = [f"--{name}={getattr(options, name)}" for name in ("data", "checkpoints", "steps")]
        command = [sys.executable, *launcher, __file__, "one-worker", *flags]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)

    turns = [[measure(count) for count in (1, 2)] for _ in range(options.turns or 3)]
    for work in turns[0][0]:
        one, two = (statistics.median(turn[index][work] for turn in turns) for index in (0, 1))
        report(f"{work} on 2 one-thread workers", "1 worker", len(turns), one / two)


ROWS = {"loop": loop, "distillation": distillation, "workers": workers, "one-worker": one_worker}

if __name__ == "__main__":
    parser = cifar_parser(__doc__, ROWS)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--turns", type=int)
    options = parser.parse_args()
    for row in options.rows:
        ROWS[row](options)
