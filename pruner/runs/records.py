"""The schema of a run folder: a record for each JSON file, and the form of each array."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

Origin = Literal["trained", "new head", "scratch"]
# Logits for one class of a sample, for each of its tokens or for each of several labels; a vector; scores;
# or the next token of a text.
Output = Literal["classes", "tokens", "labels", "embedding", "scores", "text"]
Accuracy = Literal["holds", "unproven", "fails"]
Status = Literal["running", "paused", "interrupted", "failed", "finished"]

FORMAT_VERSION = 3
EVERY_OUTPUT = "*"  # In place of the main output's name, where all that a model returns counts.
OWN_TASK = "own"  # In place of a task's name, where the user has given a Task.
GENERATE, GENERAL = "generate", "general rise"  # A language model's task, and one of its metrics.
TEACHER = "teacher"  # The folder in which a run keeps its outside teacher.
NEIGHBOURS = 10  # That an embedding's agreement counts.
INT8_ALONE = "int8 alone"  # Among stage 0's timings: the speed-up of the uncut model in int8.

EXPORTS = "exports"  # Likewise: 0 if the model cannot be exported for serving.
SLOWED = 1.15  # A model that takes this many times as long as it did before is slowed by other work.
GGUF_TYPES = ("q8_0", "q4_k_m")
ARRAYS = {  # The type, and the number of axes.
    "scores.npy": ("float64", 2),
    "losses.npy": ("float64", 2),
    "policy.npy": ("uint8", 1),
    "predictions.npy": ("int32", 2),
    "quality.npy": ("float64", 1),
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
    white: float | None = None  # The value of a white pixel, in images of more than 8 bits.

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.mean), *self.size


@dataclass(frozen=True)
class InputTensor:
    name: str
    shape: tuple[int, ...]  # Of one sample. Texts have the mean length, at which latency is timed.
    dtype: str
    free: tuple[int, ...] = ()  # The axes of a batch, beside the first, whose size varies.
    other_shape: tuple[int, ...] = ()  # Of another sample, on which an export is checked.


@dataclass(frozen=True)
class Generation:
    """What a language model is pruned on, and the request that is timed."""

    data: Literal["texts", "prompts", "answers", "short answers"] = "texts"
    prompt_tokens: int = 64
    new_tokens: int = 16
    weight_size: float = 0  # Of the starting model's layers, as a root mean square.

    @property
    def is_narrow(self) -> bool:
        """Whether the model is to do this one job and no other."""
        return self.data == "short answers"


@dataclass(frozen=True)
class Signature:
    """What a model takes, where that is no single image."""

    tensors: tuple[InputTensor, ...]
    by_name: bool  # Or else by position.
    max_length: int | None = None  # For texts: they are cut off at this many tokens.
    pairs: bool = False  # Each sample is two texts.
    prompt: str = ""  # Put before each text.
    similarity: str = "cosine"  # By which embeddings are compared; or dot, euclidean or manhattan.
    padded: bool = False  # Tokens from the user's own loader, padded on the right.
    prompts: tuple[str, ...] = ()  # An embedder that ranks has one for queries and one for passages.
    generation: Generation | None = None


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
    standard_error: float | None = None  # Of the loss, if it has several rounds.


@dataclass(frozen=True)
class Architecture:
    """What `load` needs to build the starting model again."""

    source: str | None
    classes: int | None
    channels: int
    config: dict[str, Any] | None  # The source's own description.
    cuts_before: list[Cut] = field(default_factory=list)  # By earlier runs.
    first_size: tuple[int, int] | None = None  # Of the images that those cuts began from.
    main_output: str | None = None  # As `select_output` takes these two.
    gives_logits: bool = True
    minimal_units: bool = False  # See `keep_units_minimal`.
    relu_head: bool = False  # A head that the source lacks has ReLU between its layers.
    keeps_wrapper: bool = False  # DataParallel's or torch.compile's, which is then in every name.
    whole_inputs: Any = None  # If only the model's dense part is pruned: the shapes that all of it takes.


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
    task: str  # Its name among the tasks.
    metric: str  # The one that decides.
    matches: Output | None  # Without labels: what the starting model's answers are.
    clock: str  # Where latency is timed, in words.
    copies: dict[str, int] = field(default_factory=dict)  # By held-out split: left out as copies of others.
    in_points: bool = True  # The metric counts out of 100. A user's own has its own units.
    in_percent: bool = False  # A change of the metric counts in percent of the starting model's.
    lower_is_better: bool = False  # The stages' `quality.npy` is then negated, so that more is better there.
    budget_from: int = 0  # The first stage under the present target and budget: a finished run may go on.

    @property
    def noun(self) -> str:
        return noun_for(self.preprocessing)

    @property
    def generation(self) -> Generation | None:
        return getattr(self.preprocessing, "generation", None)

    @property
    def quantisation(self) -> str:
        """What a stage's `int8` stands for."""
        return (
            self.config["quantize"]
            if self.config.get("quantize") in GGUF_TYPES
            else "q8_0"
            if self.generation
            else "int8"
        )


def noun_for(taken: Preprocessing | Signature) -> str:
    return "images" if isinstance(taken, Preprocessing) else "texts" if taken.max_length else "samples"


class _Measured(BaseModel):
    """Beside its fields it has the task's metrics, under keys such as `val_top1`. The first decides."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)

    def _deciding(self, prefix: str) -> Any:
        return next(
            (value for key, value in (self.model_extra or {}).items() if key.startswith(prefix)), None
        )


def metric_key(split: str, metric: str) -> str:
    return f"{split}_{'top1' if metric == 'agreement' else metric.replace('-', '').replace(' ', '_')}"


class Int8(_Measured):
    """How a stage's file was quantised, and what the stage measured before that."""

    layers: int  # That run in integers.
    in_float: dict[str, float]  # The layers left so, each with the nats that quantising it alone loses.
    divergence: float | None  # Of the file's answers from the float model's, in nats.
    fine_tuned: bool  # With fake quantisation. The stage's float weights are those from before.
    float_speedup: float

    @property
    def float_val(self) -> float:
        return self._deciding("float_val_")

    @property
    def float_test(self) -> float | None:
        return self._deciding("float_test_")


@dataclass(frozen=True)
class Shift:
    layers: list[str]  # Whose weights are zero or signed powers of two.
    bits: int  # For each of those weights.
    mean_bits: float  # Over all parameters.


@dataclass(frozen=True)
class Phases:
    """The two parts of a language model's request."""

    prompt_speedup: float
    generation_speedup: float
    prompt_share: float  # Of the stage's latency.


class Result(_Measured):
    """What a finished stage measured. With `int8`, accuracy and speed are those of its file."""

    stage: int
    removed: list[str]
    macs: int
    params: int
    latency_ms: float
    speedup: float
    epochs: float
    held: bool
    speedup_interval: tuple[float, float] | None = None
    int8: Int8 | None = None
    shift: Shift | None = None
    timing_noisy: bool = False
    phases: Phases | None = None
    file: str | None = None  # The one to serve, if the stage made one.
    failure: str | None = None  # What is broken on validation, whatever the metric says.

    @property
    def val(self) -> float:
        return self._deciding("val_")

    @property
    def test(self) -> float | None:
        return self._deciding("test_")

    @property
    def reported(self) -> float:
        return self.val if self.test is None else self.test

    @property
    def reference_ms(self) -> float:
        """What the starting model or the teacher took, in turns with this stage."""
        return self.latency_ms * self.speedup

    def general_rise(self, split: str = "val") -> float | None:
        """Of a language model's perplexity on general text, in percent, if that was measured."""
        return getattr(self, metric_key(split, GENERAL), None)

    def drop_from(self, start: "Result") -> float:
        """The loss on validation, or that of the task's steadier metric if both have one and it is more."""
        before, after = (getattr(each, "val_steady", None) for each in (start, self))
        return max(start.val - self.val, before - after if before and after is not None else -math.inf)


@dataclass(frozen=True)
class Manifest:
    """`stage.json`. A file that it does not list does not count."""

    files: dict[str, str] = field(default_factory=dict)  # Each with its checksum.
    timings: dict[str, float] = field(default_factory=dict)
    chosen: list[str] | None = None  # Once it has a plan: the units that it removes, cheapest first.
    result: Result | None = None
    is_last: bool = False
    picked: int | None = None  # The run's result, among the stages up to this one.
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class Verdict:
    """Whether a stage can be shipped, and the lines that say so."""

    accuracy: Accuracy
    headline: str
    reason: str  # For that word. If it is `unproven`, also what would settle it.
    target_met: bool
    facts: dict[str, str]
    cautions: list[str]
    next_command: str
    ship: str  # The one file.
    lines: list[str]


@dataclass(frozen=True)
class StageTiming:
    """The fields of a `Result` that depend on the machine."""

    latency_ms: float
    speedup: float
    speedup_interval: tuple[float, float] | None
    timing_noisy: bool
    phases: Phases | None = None


@dataclass(frozen=True)
class Timings:
    """A file in `timings/`: the stages as another machine has timed them, and its pick."""

    machine: str
    clock: str
    latency_batch: int
    stages: list[StageTiming]
    speedup: float | None  # What the pick was asked for, if not the run's own goal.
    max_drop: float | None
    result_stage: int
    run: str  # See `RunFiles.state`.


@dataclass(frozen=True)
class Summary:
    """`summary.json`."""

    status: Status = "running"
    message: str | None = None
    result_stage: int | None = None
    stages: list[Result] = field(default_factory=list)
    metric: str = "top-1"  # The one that decides.
    verdict: Verdict | None = None


@dataclass(frozen=True)
class LogRow:
    """A row of `train_log.csv`."""

    step: int
    epoch: float
    lr: float
    loss: float
    val: float | None = None  # In the file, under the metric's key.
    gain: float | None = None  # AdaScale's. Without that, there is no such column.
