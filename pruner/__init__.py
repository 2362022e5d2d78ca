"""Make a trained PyTorch model faster."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"
__all__ = ["Task", "Unit", "choose_cut", "find_units", "load", "remove_units", "score_units"]

# ONNX Runtime reports to its maker unless this is set before it is imported. Workers inherit it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from .runs.loading import load
    from .search.knapsack import choose_cut
    from .search.unit_scores import score_units
    from .task import Task
    from .units import Unit, find_units, remove_units

# Exported lazily: the command line must be able to answer without importing torch.
_HOMES = {
    "Task": "task",
    "Unit": "units",
    "find_units": "units",
    "remove_units": "units",
    "score_units": "search.unit_scores",
    "choose_cut": "search.knapsack",
    "load": "runs.loading",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    if name in ("metrics", "stages"):
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "metrics", "stages"]
