"""What `run.json` says of a run."""

import platform
from dataclasses import asdict
from importlib.metadata import version

import torch

import infoprune
from infoprune.backends.clock import Clock
from infoprune.errors import counted
from infoprune.runs.reader import checksum
from infoprune.runs.records import FORMAT_VERSION, Run, UnitRecord
from infoprune.sources.weights import fingerprint
from infoprune.units import Unit

from ..config.forms import as_record
from ..config.settings import Config
from ..model.starting import Start
from ..tasks.task import Task
from ..training.step import cpu_has_bf16
from ..workers.group import Workers
from .samples import Prepared


def record_of(
    config: Config,
    workers: Workers,
    start: Start,
    samples: Prepared,
    units: list[Unit],
    policy: list[int] | None,
    name: str,
    task: Task,
    clock: Clock,
) -> Run:
    state, data, matches = start.model.state_dict(), samples.data, task.matches
    threads = counted(clock.threads, "thread") if clock.threads else "its default threads"
    # Random initial weights differ between torch builds, and are not the user's input.
    random = start.origin == "scratch" and config.training.train_epochs != 0
    layout = checksum(str([(key, tuple(value.shape)) for key, value in state.items()]).encode())
    fingerprints = {name: split.fingerprint() for name, split in data.splits.items()}
    device = workers.device
    packages = {type(module).__module__.partition(".")[0] for module in start.model.modules()}
    libraries = sorted(packages & {"timm", "transformers"})
    return Run(
        format_version=FORMAT_VERSION,
        config=as_record(config),
        versions={"infoprune": infoprune.__version__}
        | {name: version(name) for name in ("torch", "torchvision", "numpy", *libraries)},
        environment={
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
            "bf16": "yes" if cpu_has_bf16() else "no",
            "workers": workers.count,
            "threads": torch.get_num_threads(),
        },
        fingerprints=fingerprints | {"weights": layout if random else fingerprint(state)},
        images={role: feed.count for role, feed in samples.feeds.items()},
        classes=data.classes,
        preprocessing=samples.feeds["train"].preprocessing,
        architecture=start.architecture,
        origin=start.origin,
        val_flatters=data.val_is_cut
        and start.origin != "new head"
        and not (random or matches or task.in_percent),
        policy=policy,
        units=[UnitRecord(**asdict(unit)) for unit in units],
        task=name,
        metric=task.metric,
        matches=matches,
        clock=f"{clock.backend.title} on {'a GPU' if clock.backend.is_on_gpu(device) else threads}",
        copies=samples.copies,
        in_points=task.in_points,
        in_percent=task.in_percent,
        lower_is_better=task.lower_is_better,
    )
