"""Every setting, defined once. Flags, TOML keys, `run()` arguments and `run.json` follow from it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema, StrictBool
from pydantic.types import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic_core import core_schema

from infoprune.moves import MOVES
from infoprune.search import ESTIMATORS
from infoprune.search.rules import RULES

IN_MEMORY = "<in memory>"  # Stored in place of a model or data that was passed as an object.
NAMED_DATA = ("digits", "cifar10", "cifar100", "svhn", "mnist", "fashion-mnist")
PRESETS: dict[str, dict[str, Any]] = {
    "ped": {
        "score": "energy-ped",
        "select": "ckmeans",
        "optimizer": "sgd",
        "schedule": "step",
        "distill": False,
    },
    "deploy": {"shrink": tuple(MOVES), "runtime": "onnx", "quantize": "int8", "max_drop": 1.0},
}

Share = Annotated[float, Field(gt=0, lt=1)]
# The first work that a setting shapes. It may change until that work has begun; None means always.
Work = Literal["start", "stage 0 training", "training", "scoring", "selection", "retraining"] | None


def setting(default: Any, used_by: Work, help: str, metavar: str | None = None) -> Any:
    return Field(default, description=help, json_schema_extra={"used_by": used_by, "metavar": metavar})


def _one_of(*names: str) -> GetPydanticSchema:
    return GetPydanticSchema(lambda *_: core_schema.literal_schema(list(names)))


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class ModelSettings(_Settings):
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
    allow_pickle: StrictBool = setting(
        False, None, "read a checkpoint of pickled objects, which can run code"
    )
    architecture: str | None = setting(
        None, None, "file.py:factory of the unpruned model, to open a run made from your own code"
    )
    image_size: tuple[PositiveInt, ...] | None = setting(
        None, "start", "side, or height and width (default: the hub model's, else the data's)"
    )
    mean: tuple[float, ...] | None = setting(None, "start", "subtracted from pixels scaled to [0, 1]")
    std: tuple[PositiveFloat, ...] | None = setting(None, "start", "what pixels are then divided by")
    max_length: Annotated[int, Field(ge=8)] | None = setting(
        None, "start", "tokens at which a text is cut off (default: the most that the model takes)"
    )


class DataSettings(_Settings):
    """data"""

    data: str | None = setting(
        None,
        "start",
        "an image folder, a table of images or texts, an .npz, or digits, cifar10, cifar100, svhn, mnist, "
        "fashion-mnist (default: digits)",
    )
    val: str | None = setting(None, "start", "validation samples, as a folder, table or .npz", metavar="PATH")
    test: str | None = setting(None, "start", "test samples, only ever reported on", metavar="PATH")
    task: Literal["auto", "classify", "match"] = setting(
        "auto",
        "start",
        "match keeps the model's answers and needs no labels; auto classifies if there are any",
    )
    val_share: Share = setting(
        0.1, "start", "share held out, up to 5,000 samples, if there is no validation set"
    )
    classes: tuple[str, ...] | None = setting(
        None, "start", "class names in the model's order, or a file with one a line (default: sorted)"
    )
    input_column: str | None = setting(
        None, "start", "a table's column of images or texts; for pairs of texts, FIRST,SECOND", "NAME|N"
    )
    label_column: str | None = setting(None, "start", "a table's column of labels", "NAME|N")
    data_dir: str | None = setting(
        None, None, "where named data sets and decoded images are kept (default: ~/.cache/infoprune)"
    )


class TargetSettings(_Settings):
    """target (give one; default: half the MACs, or the most possible)"""

    remove: NonNegativeInt | None = setting(None, "selection", "number of units to remove; 0 only quantises")
    cut_macs: Share | None = setting(None, "selection", "share of MACs to take away")
    cut_params: Share | None = setting(None, "selection", "share of parameters to take away")
    speedup: Annotated[float, Field(gt=1)] | None = setting(None, "selection", "measured speed-up to reach")
    policy: str | None = setting(
        None, "selection", ".npy with 1 (keep) or 0 (remove) for each unit", metavar="FILE"
    )


class PruningSettings(_Settings):
    """pruning"""

    shrink: tuple[Annotated[str, _one_of(*MOVES, "all")], ...] = setting(
        ("depth",),
        "selection",
        "the moves: smaller images, fewer inner channels or heads, two thin layers for one, fewer units",
    )
    quantize: Literal["none", "int8", "shift"] = setting(
        "none", "selection", "int8 leaves a calibrated ONNX file; shift trains weights that are powers of two"
    )
    shift_layers: PositiveInt | None = setting(
        None, "selection", "round only the last N layers (default: all)"
    )
    score: Annotated[str, _one_of(*ESTIMATORS)] = setting(
        "shannon", "scoring", "estimator; shannon is mutual information, energy-ped the published energy form"
    )
    rounds: PositiveInt = setting(8, "scoring", "scoring rounds per stage")
    round_size: Annotated[int, Field(ge=4)] = setting(
        200, "scoring", "samples in a round, and in greedy's sample"
    )
    select: Annotated[str, _one_of("greedy", *RULES)] = setting("greedy", "selection", "selection rule")
    keep: tuple[str, ...] | None = setting(
        None, "selection", "protect units or layers by name", metavar="GLOB"
    )
    stages: PositiveInt | None = setting(None, "selection", "stages (default: 1, or 5 with --max-drop)")
    max_drop: NonNegativeFloat | None = setting(
        None,
        "selection",
        "the result stays within this many points of the starting validation accuracy; "
        "with no target, go as deep as that holds",
    )
    latency_batch: PositiveInt = setting(1, "start", "batch size at which latency is timed")
    runtime: Literal["torch", "onnx", "onnx-cuda"] = setting(
        "torch", "start", "where latency is timed; onnx is ONNX Runtime on the CPU, onnx-cuda on a GPU"
    )
    latency_threads: PositiveInt | None = setting(
        None, "start", "threads that latency is timed on (default: the runtime's own choice)"
    )
    preset: Annotated[str, _one_of(*PRESETS)] | None = setting(
        None,
        None,
        "deploy: all moves, timed in ONNX Runtime, int8, and with no target --max-drop 1; "
        "ped: the published method, as a baseline",
    )


class TrainingSettings(_Settings):
    """training"""

    epochs: NonNegativeFloat | None = setting(
        10.0,
        "retraining",
        "retraining epochs over all stages; 0 refits in closed form instead; "
        "where moves are priced, it follows the size of the data unless this is given",
    )
    minutes: PositiveFloat | None = setting(
        None, "scoring", "a budget for the whole run, in place of --epochs", "M"
    )
    distill: StrictBool = setting(
        True, "retraining", "learn from the original model's logits and feature maps"
    )
    optimizer: Literal["muon", "sgd", "adam", "adamw", "radam", "rmsprop", "adagrad", "adadelta"] | None = (
        setting("muon", "retraining", "for retraining; texts get adamw unless this is given")
    )
    lr: PositiveFloat | None = setting(None, "retraining", "peak rate (default: by optimizer and model)")
    weight_decay: NonNegativeFloat | None = setting(None, "retraining", "(default: by optimizer)")
    schedule: Literal["linear", "cosine", "step", "multistep"] = setting(
        "linear", "retraining", "how the rate falls"
    )
    milestones: tuple[Share, ...] = setting(
        (0.5, 0.75), "retraining", "shares of a stage where multistep divides the rate by 10"
    )
    warmup: Annotated[float, Field(ge=0, lt=1)] = setting(
        0.05, "retraining", "share of a stage in which the rate rises"
    )
    train_epochs: NonNegativeFloat | None = setting(
        None,
        "stage 0 training",
        "epochs of stage 0 (default: 30 from scratch, 3 after a new head "
        "or 6 from 64 pixels up, 0 with trained weights)",
    )
    train_lr: PositiveFloat | None = setting(None, "stage 0 training", "peak rate of stage 0")
    batch_size: Annotated[int, Field(ge=2)] = setting(64, "training", "samples per step, over all workers")
    accumulate: PositiveInt = setting(1, "training", "passes that each step is split into, to save memory")
    parallel: Literal["ddp", "fsdp"] = setting(
        "ddp", "training", "whether each worker holds the whole model in training, or a slice of it"
    )
    adascale: StrictBool = setting(
        False, "retraining", "scale SGD's rate and schedule from a batch of one pass to the whole batch"
    )
    augment: Literal["auto", "none", "crop", "flip", "crop-flip", "zoom", "zoom-flip"] = setting(
        "auto",
        "training",
        "random shifts (crop), resized crops and brightness (zoom) and mirroring (flip); "
        "auto zooms from 64 pixels up, and never mirrors digits or letters",
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto",
        "training",
        "auto is bf16 on GPUs that have it, and on such CPUs for texts and from 64 pixels up",
    )
    checkpoint_seconds: PositiveFloat = setting(60.0, None, "time between checkpoints")
    checkpoint_steps: PositiveInt | None = setting(None, None, "also save every so many steps")


class RunSettings(_Settings):
    """running"""

    out: str | None = setting(None, None, "run folder (default: in output/, named from the settings)")
    seed: Annotated[int, Field(ge=0, lt=2**63)] = setting(0, "start", "fixes every random choice")
    stop_after: Literal["score", "select"] | None = setting(None, None, "pause there to look")
    device: str = setting("auto", None, "cpu, cuda or cuda:N")
    nproc: PositiveInt = setting(1, None, "worker processes on this machine")
    loader_workers: NonNegativeInt | None = setting(
        None, None, "processes per worker that read streamed images (default: by core count)"
    )
    timeout: PositiveFloat = setting(600.0, None, "seconds to wait for a stalled worker")


GROUPS = (ModelSettings, DataSettings, TargetSettings, PruningSettings, TrainingSettings, RunSettings)


class Config(RunSettings, TrainingSettings, PruningSettings, TargetSettings, DataSettings, ModelSettings):
    """All settings. A function takes the group that it uses. `parsing.make_config` builds them."""

    @property
    def names_units(self) -> bool:
        """Whether a setting speaks of whole units, and so leaves no room for other moves."""
        return self.remove is not None or self.policy is not None or self.select != "greedy"

    @property
    def mixes_moves(self) -> bool:
        """Whether options are priced and combined, rather than units removed one after another."""
        return not self.names_units and (self.shrink != ("depth",) or self.runtime != "torch")


def usual_optimizer(for_texts: bool) -> str:
    """On a batch of short texts, Muon's own step would take longer than the model's."""
    return "adamw" if for_texts else "muon"


def implied(given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that these settings bring with them."""
    found = dict(PRESETS.get(str(given.get("preset")), {}))
    if any(given.get(name) is not None for name in TargetSettings.model_fields):
        found.pop("max_drop", None)
    if Config.model_construct(**given).names_units:
        found.pop("shrink", None)
    if (model := str(given.get("model"))).startswith("hf:") or Path(model, "run.json").expanduser().is_file():
        found["optimizer"] = None  # Left to what the model reads.
    if given.get("quantize") == "int8":
        found["runtime"] = "onnx"
    if given.get("minutes") or Config.model_construct(**found | dict(given)).mixes_moves:
        found["epochs"] = None  # Left to the budget, or the size of the data.
    return found
