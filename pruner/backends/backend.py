"""What a backend is. Nothing outside this package knows more of any."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ..forward.inputs import Inputs
from ..forward.outputs import Outputs
from ..structure.layers import Layer
from .timing import in_turns

Runner = Callable[[Inputs], Tensor | Outputs]
Ranges = Mapping[str, Any]  # What calibration found, in the quantiser's own terms.


class Quantiser(Protocol):
    """Makes int8 files from one float file."""

    layers: dict[str, str]  # Those that it can quantise: from its own name for each to the module's path.

    def calibrate(
        self, batches: Sequence[Inputs], gathered: Callable[[np.ndarray], np.ndarray]
    ) -> list[Ranges]:
        """From this worker's batches to the ranges to try. `gathered` stacks every worker's array."""

    def quantised(self, ranges: Ranges, in_float: Collection[str] = ()) -> bytes:
        """Write the int8 file, less the layers `in_float`. Without `ranges`, it serves only for timing."""

    def layer_ranges(self, ranges: Ranges, in_float: Collection[str]) -> dict[str, tuple[Any, Any]]:
        """Give each module's input and output range, as `FakeQuantize` takes them."""

    def integer_layers(self, content: bytes) -> int:
        """Count the layers of an int8 file that really run in integers."""


class Backend(ABC):
    """A runtime: it exports a model, opens the result, and times single layers."""

    title: str
    suffix = ""  # Of its file, if it serves one.
    quantises = False

    def check(self) -> None:  # noqa: B027
        """Raise `InputError` if this machine lacks what the runtime needs."""

    def is_on_gpu(self, device: torch.device) -> bool:
        """Whether it serves on a GPU, in a run that trains on `device`."""
        return False

    @abstractmethod
    def export(self, model: nn.Module, inputs: Inputs, metadata: dict[str, str], fold: bool = True) -> Any:
        """Return what is served, which is bytes if there is a `suffix`. `fold` allows changed weights."""

    @abstractmethod
    def open(self, content: Any, threads: int | None) -> Runner:
        """Make what `export` gave callable, on so many threads if the runtime has its own."""

    def time_layers(
        self, layers: Sequence[Layer], batch: int, threads: int | None, device: torch.device, int8: bool
    ) -> list[float]:
        """Return each layer's milliseconds. Only their ratios count, so PyTorch's will do as a default."""
        with torch.random.fork_rng(devices=[]):
            tasks = [
                partial(layer.module().to(device), torch.ones(layer.input_shape(batch), device=device))
                for layer in layers
            ]
        return in_turns(tasks, 0, passes=1).ms  # A model's layers do push each other out of the cache.

    def quantiser(self, content: bytes) -> Quantiser:
        """Needed only if the backend `quantises`."""
        raise NotImplementedError

    def quantised(self, content: Any, kind: str) -> Any:
        """Quantise a file with no samples. Where the runtime calibrates, it then serves only for timing."""
        return self.quantiser(content).quantised({})
