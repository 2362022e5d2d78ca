"""A classifier's logits, also where the model goes on to turn them into probabilities."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .inputs import Inputs, call
from .outputs import Outputs, gives_logits, selected_output

SQUASHES = {"softmax", "log_softmax", "sigmoid", "sigmoid_", "log_sigmoid", "special_expit"}
_KEEPS_MEANING = {"log", "exp", "clamp", "clip", "clamp_min"}
_RESHAPES = {"squeeze", "view", "reshape", "flatten", "__getitem__"}
_RESHAPES |= {"contiguous", "clone", "float", "to", "type_as"}


class Logits(nn.Module):
    """A classifier's logits as `[samples, classes]`, whatever form the model gives them.

    If the model is `squashed`, its last softmax or sigmoid is passed by. One logit stands for two classes.
    What is no logits, such as a score or several tensors, stays as it is.
    """

    def __init__(self, model: nn.Module, squashed: bool) -> None:
        super().__init__()
        self.model, self.squashed = model, squashed

    def forward(self, inputs: Inputs) -> Any:
        if self.squashed and gives_logits(self.model):
            return _with_two_classes(self._unsquashed(inputs))
        return self.from_output(selected_output(self.model, call(self.model, inputs)))

    def from_output(self, output: Tensor | Outputs) -> Any:
        """The same, where only the output is at hand, as that of an exported file."""
        if isinstance(output, Outputs):
            return output
        if not gives_logits(self.model):
            return output[:, None] if output.ndim == 1 else output
        return _with_two_classes(_undone(output) if self.squashed else output)

    def _unsquashed(self, inputs: Inputs) -> Tensor:
        with _SquashWatcher() as watcher:
            output = selected_output(self.model, call(self.model, inputs))
        assert isinstance(output, Tensor)
        if output in watcher.before:
            return watcher.before[output]
        # Some models squash in eval mode only. Others do it by hand, or take a mean of several.
        return _undone(output) if output.numel() in watcher.sizes else output


class Lent(Logits):
    """Lends the model to a function. DDP and FSDP must see a pass begin and end, whoever calls the model."""

    def forward(self, work: Callable[[nn.Module], Any]) -> Any:
        return work(self.model)


def _with_two_classes(output: Tensor) -> Tensor:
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
