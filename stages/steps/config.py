"""The settings of the steps: how far to cut, how to search, and where the result is served."""

from typing import Annotated, Literal

from pydantic import Field
from pydantic.types import NonNegativeFloat, NonNegativeInt, PositiveInt

from infoprune.backends import BACKENDS
from infoprune.moves import move_names
from infoprune.search import ESTIMATORS
from infoprune.search.rules import RULES

from ..config.fields import Component, Share, one_of, setting

TARGETS = ("remove", "cut_macs", "cut_params", "speedup", "policy")
_SMALLEST_ROUND = 48


class TargetConfig(Component):
    """target (give --speedup or one of the first four; default: half the MACs, if possible)"""

    remove: NonNegativeInt | None = setting(None, "selection", "number of units to remove; 0 only quantises")
    cut_macs: Share | None = setting(None, "selection", "share of MACs to take away")
    cut_params: Share | None = setting(None, "selection", "share of parameters to take away")
    speedup: Annotated[float, Field(gt=1)] | None = setting(None, "selection", "measured speed-up to reach")
    policy: str | None = setting(
        None, "selection", ".npy with 1 (keep) or 0 (remove) for each unit", metavar="FILE"
    )
    max_drop: NonNegativeFloat | None = setting(
        None,
        "selection",
        "the result stays within this many points of the starting validation accuracy, or percent of its "
        "perplexity; "
        "with no target, seek the fastest model that holds",
    )
    stages: PositiveInt | None = setting(
        None, "selection", "cuts, with equal training (default: a climb for --speedup and --max-drop, else 1)"
    )

    @property
    def is_given(self) -> bool:
        return any(getattr(self, name) is not None for name in TARGETS)


class SearchConfig(Component):
    """search"""

    shrink: tuple[Annotated[str, one_of(*move_names(), "all")], ...] = setting(
        ("depth",),
        "selection",
        "the moves: smaller images, trimmed images, fewer inner channels or heads, two thin layers for one, "
        "fewer units, and for a language model attentions or MLPs alone and fewer tokens; "
        "all is size, width, rank and depth",
    )
    keep: tuple[str, ...] | None = setting(
        None, "selection", "protect units or layers by name", metavar="GLOB"
    )
    select: Annotated[str, one_of("greedy", *RULES)] = setting(
        "greedy", "selection", "greedy cuts by the losses; the others remove units by their own scores"
    )
    score: Annotated[str, one_of(*ESTIMATORS)] = setting(
        "shannon", "scoring", "estimator; shannon is mutual information, energy-ped the published energy form"
    )
    rounds: PositiveInt = setting(8, "scoring", "rounds of scoring, and of the losses' standard errors")
    round_size: Annotated[int, Field(ge=4)] = setting(
        200, "scoring", "samples in a round, and in the sample that prices the options"
    )

    def with_effort(self, effort: float) -> "SearchConfig":
        """Return the settings for this share of the usual work."""
        size = min(self.round_size, max(_SMALLEST_ROUND, round(self.round_size * effort)))
        return self.model_copy(update={"rounds": max(1, round(self.rounds * effort**2)), "round_size": size})


class ServingConfig(Component):
    """serving"""

    runtime: Annotated[str, one_of(*BACKENDS)] = setting(
        "torch", "start", "where latency is timed; onnx is ONNX Runtime on the CPU, onnx-cuda on a GPU"
    )
    latency_batch: PositiveInt = setting(1, "start", "batch size at which latency is timed")
    latency_threads: PositiveInt | None = setting(
        None, "start", "threads that latency is timed on (default: the runtime's own choice)"
    )
    quantize: Literal["none", "int8", "shift", "q8_0", "q4_k_m"] = setting(
        "none",
        "selection",
        "int8 leaves a calibrated ONNX file; shift trains weights that are powers of two; "
        "the last two are llama.cpp's",
    )
    shift_layers: PositiveInt | None = setting(
        None, "selection", "round only the last N layers (default: all)"
    )
