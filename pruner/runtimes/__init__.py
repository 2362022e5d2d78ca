"""Where a model is served, and so where it is timed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..table import Table

Runner = Callable[[Any], Any]  # From a batch of inputs to the model's main output.


@dataclass(frozen=True)
class Runtime:
    title: str
    write: Callable[..., Any]  # From a model, inputs and metadata to what is served.
    open: Callable[[Any, int | None], Runner]  # With the number of threads, if the runtime has its own.
    time_layers: Callable[..., list[float]] | None = None  # For `Clock.time_layers`.


RUNTIMES: Table[Runtime] = Table(
    __name__,
    {"torch": "eager:EAGER", "onnx": "onnx:ONNX", "onnx-cuda": "onnx_cuda:ONNX_CUDA", "pt2": "pt2:PT2"},
)
FORMATS = ["onnx", "pt2"]  # The runtimes that are named for their file's suffix.
