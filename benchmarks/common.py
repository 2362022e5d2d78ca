"""Arguments, inputs and timing that the benchmarks share."""

import argparse
import copy
import platform
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from infoprune.stages.config.parsing import make_config
from infoprune.stages.method import Method
from infoprune.stages.setup.assembly import assemble
from infoprune.stages.store.stage import Stage
from infoprune.stages.tasks.evaluation import evaluate
from infoprune.stages.training.distill import SMALL_IMAGES, Balance, Teacher
from infoprune.stages.training.optimizers import Schedule
from infoprune.stages.workers.group import Workers, pick_device
from infoprune.stages.workers.process import keep_freed_memory

keep_freed_memory()  # As the command line does. Baselines get it too.


def parser(description: str | None, parts: list[str]) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("parts", nargs="*", default=parts, metavar="PART", help=f"of: {', '.join(parts)}")
    arguments.add_argument("--data", type=Path, required=True, help="CIFAR-10, as train/ and test/ folders")
    arguments.add_argument(
        "--checkpoints", type=Path, required=True, help="holds resnet56-*.th, resnet20-*.th"
    )
    arguments.add_argument("--device", default="cpu")
    return arguments


def options_with_out(description: str | None, parts: list[str], out: str) -> argparse.Namespace:
    """The parsed options of a benchmark that keeps its runs, by default in `out`."""
    arguments = parser(description, parts)
    arguments.add_argument("--out", type=Path, default=Path(out))
    return arguments.parse_args()


def cifar_settings(arguments: argparse.Namespace, model: str = "resnet56") -> dict[str, Any]:
    weights = next(arguments.checkpoints.glob(f"{model}-*.th"))
    return {"model": model, "weights": weights, "data": arguments.data, "device": arguments.device}


def cifar_method(
    arguments: argparse.Namespace, workers: Workers | None = None, **settings: Any
) -> tuple[Method, Stage]:
    """The steps for ResNet-56, and a first stage in a scratch folder."""
    return method_of(cifar_settings(arguments) | settings, workers)


def method_of(settings: dict[str, Any], workers: Workers | None = None) -> tuple[Method, Stage]:
    config = make_config({"out": tempfile.mkdtemp()} | settings)
    workers = workers or Workers(pick_device(config.device))
    folder, _, method = assemble(config, {}, workers)
    return method, Stage(1, folder, workers)


def teacher_of(method: Method, balance: Balance = SMALL_IMAGES) -> Teacher:
    return Teacher(method.original, method.recovery.structure, method.example, method.measure.task, balance)


def plain_teacher_of(method: Method, balance: Balance = SMALL_IMAGES) -> Teacher:
    """The baseline: a channels-last copy that takes the whole batch, with nothing folded."""
    teacher = teacher_of(method, balance)
    teacher.model = copy.deepcopy(method.original).to(memory_format=torch.channels_last)
    teacher.logits.model = teacher.model
    teacher.chunk = method.recovery.trainer.settings.batch_size
    return teacher


def train_steps(
    method: Method, stage: Stage, model: nn.Module, optimizer: str, teacher: Teacher | None, steps: int
) -> None:
    """The product's whole loop, with its set-up and closing checkpoint."""
    trainer = method.recovery.trainer
    stage.workers.on_first(lambda: stage.folder.drop_progress(stage.number))
    epochs = steps / (len(trainer.feed) // trainer.settings.batch_size)
    trainer.train(stage, model, Schedule(epochs, optimizer, 0.001), teacher)


def top1(method: Method, stage: Stage, model: nn.Module, split: str = "test") -> float:
    return evaluate(model, method.measure.task, method.measure.feeds[split], stage.workers, split).metric


def seconds(task: Callable[[], object]) -> float:
    start = time.perf_counter()
    task()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def medians(tasks: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Median seconds for each task. The tasks take turns."""
    turns = [{name: seconds(task) for name, task in tasks.items()} for _ in range(repeats)]
    times = {name: statistics.median(turn[name] for turn in turns) for name in tasks}
    for name, taken in times.items():
        print(f"  {name}: {taken:.3f} s", flush=True)
    return times


def print_hardware(device: str) -> None:
    chip = torch.cuda.get_device_name() if device != "cpu" else torch.backends.cpu.get_cpu_capability()
    print(f"{platform.machine()} {chip}, {torch.get_num_threads()} threads, torch {torch.__version__}")
