"""A classifier's logits, also where the model goes on to turn them into probabilities."""

from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .inputs import Inputs, call
from .outputs import main_output

SQUASHES = {"softmax", "log_softmax", "sigmoid", "sigmoid_", "log_sigmoid", "special_expit"}
_KEEPS_MEANING = {"log", "exp", "clamp", "clip", "clamp_min"}
_RESHAPES = {"squeeze", "view", "reshape", "flatten", "__getitem__"}
_RESHAPES |= {"contiguous", "clone", "float", "to", "type_as"}


class Logits(nn.Module):
    """A classifier's logits as `[samples, classes]`, whatever form the model gives them.

    If the model is `squashed`, its last softmax or sigmoid is passed by. One logit stands for two classes.
    """

    def __init__(self, model: nn.Module, squashed: bool) -> None:
        super().__init__()
        self.model, self.squashed = model, squashed

    def forward(self, inputs: Inputs) -> Tensor:
        return as_logits(self._unsquashed(inputs) if self.squashed else main_output(call(self.model, inputs)))

    def _unsquashed(self, inputs: Inputs) -> Tensor:
        with _SquashWatcher() as watcher:
            output = main_output(call(self.model, inputs))
        if output in watcher.before:
            return watcher.before[output]
        # Some models squash in eval mode only. Others do it by hand, or take a mean of several.
        return _undone(output) if output.numel() in watcher.sizes else output


def as_logits(output: Tensor, squashed: bool = False) -> Tensor:
    """As `Logits`, where only the output is at hand."""
    output = _undone(output) if squashed else output
    return nn.functional.pad(output.reshape(-1, 1), (1, 0)) if output.shape[1:] in ((), (1,)) else output


def _undone(output: Tensor) -> Tensor:
    if (output < 0).any():
        return output
    totals = output.reshape(len(output), -1).float().sum(1)
    sums_to_all = any(((totals / whole - 1).abs() < 0.01).all() for whole in (1, 100))
    if sums_to_all and output.numel() > len(output):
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
