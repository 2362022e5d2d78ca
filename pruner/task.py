"""The user's own measure of quality."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from .errors import InputError


@dataclass(frozen=True)
class Task:
    """What a model is for, in your own code. Pass it to `infoprune.stages.run` as `task=`.

    Attributes:
        metric: `metric(model, batches) -> float`, your evaluation over any iterable of batches. It is also
            called on parts of the batches, which gives the intervals. `max_drop` is in its units.
        loss: `loss(model, batch) -> Tensor`, or a dict of terms to add up. The model is in training mode.
            Without it, retraining is distillation alone.
        inputs: `inputs(batch)` gives what the model is called with: a dict by keyword, a tuple by position,
            and anything else as one argument. By default a tuple's first item, or a dict less its labels.
        name: The metric's, in the verdict, the report and `summary.json`.
        lower_is_better: As for an error or a perplexity.
    """

    metric: Callable[[Any, Iterable[Any]], Any]
    loss: Callable[[Any, Any], Any] | None = None
    inputs: Callable[[Any], Any] | None = None
    name: str = "metric"
    lower_is_better: bool = False

    def __post_init__(self) -> None:
        for field in ("metric", "loss", "inputs"):
            if not callable(given := getattr(self, field)) and (given is not None or field == "metric"):
                raise InputError(f"A Task's {field} must be a function, not {type(given).__name__}.")
        if not isinstance(self.name, str) or not self.name.strip():
            raise InputError(f"A Task's name must be a word or two, not {self.name!r}.")
