"""What a model's output is, and whether two outputs are the same."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import InputError
from .inputs import Inputs, call, cloned, tensors_in

SQUASHES = {"softmax", "log_softmax", "sigmoid", "sigmoid_", "log_sigmoid", "special_expit"}
_KEEPS_MEANING = {"log", "exp", "clamp", "clip", "clamp_min"}
_RESHAPES = {
    "type_as",
    "squeeze",
    "view",
    "reshape",
    "flatten",
    "__getitem__",
    "contiguous",
    "clone",
    "float",
    "to",
}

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
    if (first := next(_floats_in(output), None)) is None:
        raise InputError(f"The model returns {type(output).__name__}, which holds no logits.")
    return first


def _floats_in(value: Any) -> Iterator[Tensor]:
    """Whole numbers, such as a predicted class, are no logits."""
    return (tensor for tensor in tensors_in(value) if tensor.is_floating_point())


def _named_parts(output: Any) -> dict[Any, Any]:
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = vars(output)
    elif hasattr(output, "_asdict"):
        output = output._asdict()
    items = output.items() if isinstance(output, Mapping) else ()
    return {name: value for name, value in items if list(_floats_in(value))}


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
        # Some models squash in eval mode only. Others do it by hand, or take a mean of several.
        if output.numel() not in watcher.sizes or (output < 0).any():
            return output
        totals = output.reshape(len(output), -1).float().sum(1)
        if output.shape[1:] not in ((), (1,)) and any(
            totals.allclose(totals * 0 + each, 0.01) for each in (1, 100)
        ):
            return output.float().clamp(min=1e-30).log()
        return output.float().logit(1e-7) if (output <= 1).all() else output


class _SquashWatcher(TorchFunctionMode):
    """Keeps what went into each squash: undoing one fails where its result has saturated."""

    def __init__(self) -> None:
        super().__init__()
        self.before: Any = WeakIdKeyDictionary()
        self.sizes: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        source, before = args[0] if args else kwargs.get("input"), None
        if not isinstance(source, Tensor):
            return func(*args, **kwargs)
        if name in SQUASHES:
            before = self.before.get(source, source.clone() if name.endswith("_") else source)
        elif source in self.before and name in _KEEPS_MEANING:
            before = self.before[source]
        elif source in self.before and name in _RESHAPES and args:
            before = func(self.before[source], *args[1:], **kwargs)
        result = func(*args, **kwargs)
        if before is not None:
            self.before[result] = before
        if name in SQUASHES or name == "exp":
            self.sizes.add(result.numel())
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
