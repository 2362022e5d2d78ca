"""The schema of a run folder: a record for each JSON file, and the form of each array."""

from dataclasses import dataclass, field
from typing import Any, Literal

Origin = Literal["trained", "new head", "scratch"]
Output = Literal["classes", "tokens", "embedding"]  # Logits per sample or per token, or a vector.
Status = Literal["running", "paused", "interrupted", "failed", "finished"]

NEIGHBOURS = 10  # That an embedding's agreement counts.
INT8_ALONE = "int8 alone"  # Among stage 0's timings: the speed-up of the uncut model in int8.

ARRAYS = {  # The type, and the number of axes.
    "scores.npy": ("float64", 2),
    "greedy.npy": ("float64", 2),
    "policy.npy": ("uint8", 1),
    "predictions.npy": ("int32", 2),
    "agreement.npy": ("float64", 1),
}


@dataclass(frozen=True)
class Resize:
    """A hub's own way to the input size: resize every image, then cut out its centre."""

    to: tuple[int, int]
    mode: Literal["shortest", "exact", "cover", "contain"]
    library: Literal["pillow", "torchvision"] = "pillow"
    offset: Literal["nearest", "down"] = "nearest"  # How the crop's corner is rounded.


@dataclass(frozen=True)
class Preprocessing:
    size: tuple[int, int]
    mean: tuple[float, ...]  # One per channel.
    std: tuple[float, ...]
    crop: float | None = 1.0  # The share of the image that the centre crop spans; None stretches.
    interpolation: str = "bilinear"
    resize: Resize | None = None  # If set, it gives the pixels that `crop` only comes near.
    bgr: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.mean), *self.size


@dataclass(frozen=True)
class InputTensor:
    name: str
    shape: tuple[int, ...]  # Of one sample. Texts have the mean length, at which latency is timed.
    dtype: str


@dataclass(frozen=True)
class Signature:
    """What a model takes, where that is no single image."""

    tensors: tuple[InputTensor, ...]
    by_name: bool  # Or else by position.
    max_length: int | None = None  # For texts: they are cut off at this many tokens.
    pairs: bool = False  # Each sample is two texts.


MARGINS = "margins"  # The candidate of `size` that trims images, where the other shrinks them.


@dataclass(frozen=True)
class Cut:
    """An entry of `plan.json`: one move, made on the model that the entries before it leave."""

    move: str
    changes: dict[str, Any]  # By candidate, what is left of it.

    @classmethod
    def removing(cls, units: list[str]) -> "Cut":
        return cls("depth", dict.fromkeys(units, 0))


def removed_by(plan: list[Cut]) -> list[str]:
    return [name for cut in plan if cut.move == "depth" for name in cut.changes]


@dataclass(frozen=True)
class Price:
    """An entry of `prices.json`: one option that a stage's search had."""

    move: str
    name: str
    level: int  # How much it leaves,
    full_level: int  # of this much.
    loss: float  # In the estimator's units.
    share: float  # Of the model's cost, which it would save on its own.
    saved: float  # The same in what the target counts: milliseconds, MACs or parameters.
    chosen: bool


@dataclass(frozen=True)
class Changed:
    """An entry of `changed.json`: a sample that a stage answers otherwise than stage 0."""

    sample: str
    label: int
    before: int
    after: int
    thumbnail: str | None  # A JPEG, in base64.


@dataclass(frozen=True)
class Architecture:
    """What `load` needs to build the starting model again."""

    source: str | None
    classes: int | None
    channels: int
    config: dict[str, Any] | None  # The source's own description.
    removed_before: list[str]  # By earlier runs.
    first_format: int  # Of the first of those runs, whose rules found the units.
    cuts_before: list[Cut] = field(default_factory=list)  # By earlier runs, after `removed_before`.
    first_size: tuple[int, int] | None = None  # Of the images that those cuts began from.


@dataclass(frozen=True)
class UnitRecord:
    """An entry of `units.json`."""

    name: str
    macs: int
    params: int
    removable: bool
    reason: str | None


@dataclass(frozen=True)
class Run:
    """`run.json`."""

    format_version: int
    first_format: int  # The one that the run began in, whose rules read the data.
    config: dict[str, Any]  # The application checks these as it checks flags.
    versions: dict[str, str]
    environment: dict[str, str | int]
    fingerprints: dict[str, str]
    images: dict[str, int]  # The samples in each split.
    classes: list[str]
    preprocessing: Preprocessing | Signature
    architecture: Architecture
    origin: Origin
    val_flatters: bool  # The starting weights may have been trained on the validation images.
    policy: list[int] | None
    units: list[UnitRecord]
    matches: Output | None = None  # Without labels: what the starting model's answers are.

    @property
    def metric(self) -> str:
        return "agreement" if self.matches else "top-1"

    @property
    def noun(self) -> str:
        return noun_for(self.preprocessing)


def noun_for(taken: Preprocessing | Signature) -> str:
    return "images" if isinstance(taken, Preprocessing) else "texts" if taken.max_length else "samples"


@dataclass(frozen=True)
class Int8:
    """How a stage's `model.onnx` was quantised, and what the stage measured before that."""

    layers: int  # That run in integers.
    in_float: dict[str, float]  # The layers left so, each with the nats that quantising it alone loses.
    divergence: float  # Of the file's answers from the float model's, in nats.
    fine_tuned: bool  # With fake quantisation. The stage's float weights are those from before.
    float_val_top1: float
    float_test_top1: float | None
    float_speedup: float


@dataclass(frozen=True)
class Shift:
    layers: list[str]  # Whose weights are zero or signed powers of two.
    bits: int  # For each of those weights.
    mean_bits: float  # Over all parameters.


@dataclass(frozen=True)
class Result:
    """What a finished stage measured. With `int8`, accuracy and speed are those of its file."""

    stage: int
    removed: list[str]
    macs: int
    params: int
    val_top1: float
    test_top1: float | None
    latency_ms: float
    speedup: float
    epochs: float
    held: bool
    speedup_interval: tuple[float, float] | None = None
    val_steady: float | None = None  # As `val_top1`, with close calls counted in part.
    int8: Int8 | None = None
    shift: Shift | None = None
    timing_noisy: bool = False


def last_held(results: list[Result]) -> Result:
    return next(result for result in reversed(results) if result.held)


@dataclass(frozen=True)
class Manifest:
    """`stage.json`. A file that it does not list does not count."""

    files: dict[str, str] = field(default_factory=dict)  # Each with its checksum.
    timings: dict[str, float] = field(default_factory=dict)
    chosen: list[str] | None = None
    result: Result | None = None
    is_last: bool = False


@dataclass(frozen=True)
class Summary:
    """`summary.json`."""

    status: Status = "running"
    message: str | None = None
    result_stage: int | None = None
    stages: list[Result] = field(default_factory=list)
    metric: str = "top-1"  # What the stages' `val_top1` and `test_top1` hold.


@dataclass(frozen=True)
class LogRow:
    """A row of `train_log.csv`."""

    step: int
    epoch: float
    lr: float
    loss: float
    val_top1: float | None = None
    gain: float | None = None  # AdaScale's. Without that, there is no such column.
