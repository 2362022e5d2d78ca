"""The staged pipeline: score, select, remove, retrain."""

from typing import TYPE_CHECKING, Any

__all__ = ["run"]

if TYPE_CHECKING:
    from .api import run


def __getattr__(name: str) -> Any:
    if name == "run":
        from .api import run

        return run
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
