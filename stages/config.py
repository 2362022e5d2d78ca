"""Every setting, defined once. Flags, TOML keys, `run()` arguments and `run.json` follow from it."""

from dataclasses import dataclass, field
from typing import Any, Literal

# The first work that a setting shapes. It may change until that work has begun; None means always.
Work = Literal["start", "stage 0 training", "training", "scoring", "selection", "retraining"] | None


def setting(default: Any, used_by: Work, help: str, **rules: Any) -> Any:
    """Rules: `choices`, the bounds `least`, `above`, `below`, and `metavar`."""
    return field(default=default, metadata={"used_by": used_by, "help": help, **rules})


@dataclass(frozen=True)
class ModelSettings:
    """model"""

    model: str | None = setting(
        None,
        "start",
        "resnet20/32/44/56/110/164, densenet40/100, a torchvision name, timm:NAME, hf:NAME, "
        "file.py:factory, package.module:factory, or an earlier run's folder (default: resnet20)",
    )
    weights: str | None = setting(
        None, "start", "checkpoint file or URL; for a torchvision model also a tag such as DEFAULT"
    )
    allow_pickle: bool = setting(False, None, "read a checkpoint of pickled objects, which can run code")
    architecture: str | None = setting(
        None, None, "file.py:factory of the unpruned model, to open a run made from your own code"
    )
    image_size: tuple[int, ...] | None = setting(
        None, "start", "side, or height and width (default: the hub model's, else the data's)", least=1
    )
    mean: tuple[float, ...] | None = setting(None, "start", "subtracted from pixels scaled to [0, 1]")
    std: tuple[float, ...] | None = setting(None, "start", "what pixels are then divided by", above=0)


@dataclass(frozen=True)
class DataSettings:
    """data"""

    data: str | None = setting(
        None,
        "start",
        "an image folder, an .npz, or digits, cifar10, cifar100, svhn, mnist, fashion-mnist "
        "(default: digits)",
    )
    val: str | None = setting(None, "start", "validation images, as a folder or .npz", metavar="PATH")
    test: str | None = setting(None, "start", "test images, only ever reported on", metavar="PATH")
    val_share: float = setting(
        0.1, "start", "share held out, up to 5,000 images, if there is no validation set", above=0, below=1
    )
    classes: tuple[str, ...] | None = setting(
        None, "start", "class names in the model's order, or a file with one a line (default: sorted)"
    )
    data_dir: str | None = setting(
        None, None, "where named data sets and decoded images are kept (default: ~/.cache/infoprune)"
    )


@dataclass(frozen=True)
class TargetSettings:
    """target (give one; default: half the MACs, or the most possible)"""

    remove: int | None = setting(None, "selection", "number of units to remove", least=1)
    cut_macs: float | None = setting(None, "selection", "share of MACs to take away", above=0, below=1)
    cut_params: float | None = setting(
        None, "selection", "share of parameters to take away", above=0, below=1
    )
    speedup: float | None = setting(None, "selection", "measured speed-up to reach", above=1)
    policy: str | None = setting(
        None, "selection", ".npy with 1 (keep) or 0 (remove) for each unit", metavar="FILE"
    )


@dataclass(frozen=True)
class PruningSettings:
    """pruning"""

    score: str = setting(
        "shannon",
        "scoring",
        "estimator; shannon is mutual information, energy-ped the published energy form",
        choices=("energy", "fisher", "shannon", "energy-ped"),
    )
    rounds: int = setting(8, "scoring", "scoring rounds per stage", least=1)
    round_size: int = setting(200, "scoring", "images in a round, and in greedy's sample", least=4)
    select: str = setting(
        "greedy", "selection", "selection rule", choices=("greedy", "ckmeans", "rank", "random")
    )
    keep: tuple[str, ...] | None = setting(None, "selection", "protect units by name", metavar="GLOB")
    stages: int | None = setting(None, "selection", "stages (default: 1, or 5 with --max-drop)", least=1)
    max_drop: float | None = setting(
        None,
        "selection",
        "stop at the last stage within this many points of the starting validation accuracy; "
        "with no target, go as deep as that holds",
        least=0,
    )
    latency_batch: int = setting(1, "start", "batch size at which latency is timed", least=1)
    preset: str | None = setting(None, None, "ped: the published method, as a baseline", choices=("ped",))


@dataclass(frozen=True)
class TrainingSettings:
    """training"""

    epochs: float = setting(
        10.0, "retraining", "retraining epochs over all stages; 0 refits in closed form instead", least=0
    )
    distill: bool = setting(True, "retraining", "learn from the original model's logits and feature maps")
    optimizer: str = setting(
        "muon",
        "retraining",
        "for retraining",
        choices=("muon", "sgd", "adam", "adamw", "radam", "rmsprop", "adagrad", "adadelta"),
    )
    lr: float | None = setting(None, "retraining", "peak rate (default: by optimizer and model)", above=0)
    weight_decay: float | None = setting(None, "retraining", "(default: by optimizer)", least=0)
    schedule: str = setting(
        "linear", "retraining", "how the rate falls", choices=("linear", "cosine", "step", "multistep")
    )
    milestones: tuple[float, ...] = setting(
        (0.5, 0.75),
        "retraining",
        "shares of a stage where multistep divides the rate by 10",
        above=0,
        below=1,
    )
    warmup: float = setting(0.05, "retraining", "share of a stage in which the rate rises", least=0, below=1)
    train_epochs: float | None = setting(
        None,
        "stage 0 training",
        "epochs of stage 0 (default: 30 from scratch, 3 after a new head, 0 with trained weights)",
        least=0,
    )
    train_lr: float | None = setting(None, "stage 0 training", "peak rate of stage 0's Muon", above=0)
    batch_size: int = setting(64, "training", "images per step, over all workers", least=2)
    accumulate: int = setting(1, "training", "passes that each step is split into, to save memory", least=1)
    augment: str = setting(
        "auto",
        "training",
        "random shifts (crop) and mirroring (flip); auto never mirrors digits or letters",
        choices=("auto", "none", "crop", "flip", "crop-flip"),
    )
    precision: str = setting(
        "auto", "training", "auto is bf16 on GPUs that have it", choices=("auto", "fp32", "bf16", "fp16")
    )


@dataclass(frozen=True)
class RunSettings:
    """running"""

    out: str | None = setting(None, None, "run folder (default: in output/, named from the settings)")
    seed: int = setting(0, "start", "fixes every random choice", least=0, below=2**63)
    stop_after: str | None = setting(None, None, "pause there to look", choices=("score", "select"))
    device: str = setting("auto", None, "cpu, cuda or cuda:N")
    nproc: int = setting(1, None, "worker processes on this machine", least=1)
    loader_workers: int | None = setting(
        None, None, "processes per worker that read streamed images (default: by core count)", least=0
    )
    checkpoint_seconds: float = setting(60.0, None, "time between checkpoints", above=0)
    checkpoint_steps: int | None = setting(None, None, "also save every so many steps", least=1)
    timeout: float = setting(600.0, None, "seconds to wait for a stalled worker", above=0)


GROUPS = (ModelSettings, DataSettings, TargetSettings, PruningSettings, TrainingSettings, RunSettings)


@dataclass(frozen=True)
class Config(RunSettings, TrainingSettings, PruningSettings, TargetSettings, DataSettings, ModelSettings):
    """All settings. Build it with `settings.make_config`, which checks them."""


PRESETS: dict[str, dict[str, Any]] = {
    "ped": {
        "score": "energy-ped",
        "select": "ckmeans",
        "optimizer": "sgd",
        "schedule": "step",
        "distill": False,
    }
}
