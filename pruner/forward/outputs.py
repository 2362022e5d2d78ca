"""What a model's output is, and whether two outputs are the same."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import InputError
from .inputs import Inputs, call, cloned, tensors_in

SQUASHES = {"softmax", "log_softmax", "sigmoid", "sigmoid_"}
RESHAPES = {"squeeze", "view", "reshape", "flatten", "__getitem__", "contiguous", "clone", "float", "to"}

_MAIN_NAMES = ("logits", "out", "output", "main")
_SIDE_NAMES = re.compile("aux|feat|embed|hidden|att|loss", re.IGNORECASE)


def main_output(output: Any) -> Tensor:
    """The answer among what a model returns. Named parts are chosen by name, others by coming first."""
    if isinstance(output, Tensor):
        return output
    if isinstance(logits := getattr(output, "logits", None), Tensor):
        return logits
    if parts := _named_parts(output):
        names = [name for name in _MAIN_NAMES if name in parts][:1]
        names = names or [name for name in parts if len(parts) == 1 or not _SIDE_NAMES.search(str(name))]
        if not names or (len(names) > 1 and not isinstance(output, tuple)):
            raise InputError(
                f"The model returns {', '.join(map(str, parts))}, and it is not clear which is the main "
                "output. Name that one logits, or return it alone."
            )
        return main_output(parts[names[0]])
    if (first := next(tensors_in(output), None)) is None:
        raise InputError(f"The model returns {type(output).__name__}, which holds no logits.")
    return first


def _named_parts(output: Any) -> dict[Any, Any]:
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = vars(output)
    elif hasattr(output, "_asdict"):
        output = output._asdict()
    items = output.items() if isinstance(output, Mapping) else ()
    return {name: value for name, value in items if next(tensors_in(value), None) is not None}


def is_distribution(output: Tensor) -> bool:
    if output.ndim != 2 or output.shape[1] < 2:
        return False
    return bool((output >= 0).all() and ((output.float().sum(1) - 1).abs() < 0.01).all())


class Logits(nn.Module):
    """A classifier's logits as `[samples, classes]`, whatever form the model gives them.

    If the model is `squashed`, its last softmax or sigmoid is passed by. One logit stands for two classes.
    """

    def __init__(self, model: nn.Module, squashed: bool) -> None:
        super().__init__()
        self.model, self.squashed = model, squashed

    def forward(self, inputs: Inputs) -> Tensor:
        output = self._unsquashed(inputs) if self.squashed else main_output(call(self.model, inputs))
        if output.shape[1:] in ((), (1,)):
            return nn.functional.pad(output.reshape(-1, 1), (1, 0))
        return output

    def _unsquashed(self, inputs: Inputs) -> Tensor:
        with _SquashWatcher() as watcher:
            output = main_output(call(self.model, inputs))
        if output in watcher.before:
            return watcher.before[output]
        # A softmax written out by hand, or a mean of several. Some models squash in eval mode only.
        return output.float().clamp(min=1e-30).log() if is_distribution(output) else output


class _SquashWatcher(TorchFunctionMode):
    """Keeps what went into each squash: undoing one fails where its result has saturated."""

    def __init__(self) -> None:
        super().__init__()
        self.before: Any = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, source = getattr(func, "__name__", ""), kwargs or {}, args[0] if args else None
        before = None
        if isinstance(source, Tensor) and name in SQUASHES:
            before = self.before.get(source, source.clone() if name.endswith("_") else source)
        elif isinstance(source, Tensor) and source in self.before and name in {*RESHAPES, "log", "exp"}:
            before = (
                func(self.before[source], *args[1:], **kwargs) if name in RESHAPES else self.before[source]
            )
        result = func(*args, **kwargs)
        if before is not None:
            self.before[result] = before
        return result


def output_for(model: nn.Module, inputs: Inputs) -> Tensor:
    """The model gets a copy, since it may write into its input."""
    return main_output(call(model, cloned(inputs)))


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference as a share of the largest expected value; infinite if incomparable."""
    if actual.shape != expected.shape:
        return float("inf")
    error = (actual - expected).abs().max() / expected.abs().max().clamp(min=1e-12)
    return float(error.nan_to_num(nan=float("inf")))


def agree(actual: Tensor, expected: Tensor) -> bool:
    """Whether two ways to compute an output differ by rounding only (TF32's, on a GPU)."""
    exact = expected.device.type == "cpu" and expected.element_size() >= 4
    return relative_error(actual, expected) <= (1e-3 if exact else 2e-2)
