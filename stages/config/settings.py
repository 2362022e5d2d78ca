"""All the components' configs together. Only the door sees them all: a part is handed its own."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic.types import PositiveFloat

from infoprune.backends import DEPLOYED, LANGUAGE_DEPLOYED
from infoprune.moves import ALL_MOVES
from infoprune.runs.records import GGUF_TYPES

from ..data.config import DataConfig
from ..model.config import ModelConfig
from ..steps.config import TARGETS, SearchConfig, ServingConfig, TargetConfig
from ..tasks import TASKS
from ..training.config import TrainingConfig
from ..workers.config import WorkersConfig
from .fields import Component, one_of, setting
from .urls import Url

PRESETS: dict[str, dict[str, Any]] = {
    "ped": {
        "score": "energy-ped",
        "select": "ckmeans",
        "optimizer": "sgd",
        "schedule": "step",
        "distill": False,
    },
    "deploy": {"shrink": ALL_MOVES, "runtime": DEPLOYED, "quantize": "int8", "max_drop": 1.0},
}


class RunConfig(Component):
    """run"""

    out: str | None = setting(None, None, "run folder (default: in output/, named from the settings)")
    preset: Annotated[str, one_of(*PRESETS)] | None = setting(
        None,
        None,
        "deploy: all moves, timed in ONNX Runtime, int8 (q8_0 with --runtime llama.cpp), "
        "and with no target --max-drop 1; "
        "ped: the published method, as a baseline",
    )
    task: Annotated[str, one_of("auto", "match", *TASKS)] = setting(
        "auto",
        "start",
        "auto follows the model and the labels; match keeps the model's answers, and needs none",
    )
    minutes: PositiveFloat | None = setting(
        None, "scoring", "a budget for the whole run, in place of --epochs", "M"
    )
    seed: Annotated[int, Field(ge=0, lt=2**63)] = setting(0, "start", "fixes every random choice")
    stop_after: Literal["score", "select"] | None = setting(None, None, "pause there to look")


@dataclass(frozen=True)
class Config:
    """`parsing.make_config` builds it from what people give."""

    source: ModelConfig
    dataset: DataConfig
    target: TargetConfig
    search: SearchConfig
    serving: ServingConfig
    training: TrainingConfig
    workers: WorkersConfig
    run: RunConfig

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Config":
        """From settings by name. Those that are not there have their defaults."""
        source, *rest = (
            kind(**{name: values[name] for name in kind.model_fields if name in values})
            for kind in COMPONENTS
        )
        if "://" in (source.weights or ""):
            source = source.model_copy(update={"weights": Url(values["weights"])})
        return cls(source, *rest)

    def flat(self) -> dict[str, Any]:
        return {name: value for part in vars(self).values() for name, value in part}

    def with_secrets(self) -> dict[str, Any]:
        """As `flat`, with the whole of a URL. Never store or show it."""
        return self.flat() | {"weights": getattr(self.source.weights, "whole", self.source.weights)}

    def changed(self, **values: Any) -> "Config":
        return Config.of(self.flat() | values)


COMPONENTS: list[Any] = [each.type for each in fields(Config)]


def whole_units_flag(given: Mapping[str, Any]) -> str | None:
    """The setting, if any, that speaks of whole units, and so leaves no room for other moves."""
    if given.get("policy") or given.get("remove") is not None:
        return "--policy" if given.get("policy") else "--remove"
    return None if given.get("select", "greedy") == "greedy" else f"--select {given['select']}"


def implied(given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that these settings bring with them."""
    found = dict(PRESETS.get(str(given.get("preset")), {}))
    if any(given.get(name) is not None for name in TARGETS):
        found.pop("max_drop", None)
    if whole_units_flag(given):
        found.pop("shrink", None)
    if given.get("quantize") == "int8":
        found["runtime"] = DEPLOYED
    if given.get("quantize") in GGUF_TYPES:
        found["runtime"] = LANGUAGE_DEPLOYED
    if given.get("runtime") == LANGUAGE_DEPLOYED and "quantize" in found:
        found["quantize"] = GGUF_TYPES[0]
    return found
