"""What every model source is asked for, and what it hands back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ..errors import InputError, first_line, raise_if_out_of_memory
from ..runs.records import Output

OUTPUTS = {
    "classes": "one class for each sample",
    "labels": "several labels for a sample",
    "tokens": "a label for each token",
    "scores": "scores",
    "one": "one score",
    "embedding": "embeddings",
    "text": "text",
}


@dataclass(frozen=True)
class Request:
    classes: int | None = None  # None leaves the model its own number.
    channels: int = 3  # Followed by built-in models only.
    pretrained: bool = False  # Fetch the hub's weights, where the source has any.
    config: dict[str, Any] | None = None  # `Built.config` of an earlier build, to do without the hub.
    begun: dict[str, Any] | None = None  # The same of a run that goes on, to fetch what it began with.
    output: Output = "classes"  # What the head for `classes` is to give.


@dataclass
class Built:
    model: nn.Module
    pretrained: bool = False
    new_head: bool = False  # The hub's head was for other classes, so this one is untrained.
    preprocessing: dict[str, Any] = field(default_factory=dict)  # What the source knows of it.
    unknown_input: str | None = None  # Why it lacks the preprocessing that the weights need.
    config: dict[str, Any] | None = None  # What the source needs to rebuild it without the hub.
    classes: list[str] | None = None  # What the source calls the head's outputs.
    # Renames a checkpoint's keys as the source's library does when it loads one.
    rename: Callable[[dict[str, Tensor]], dict[str, Tensor]] | None = None
    output: Output | None = None  # If the source knows what it is.
    tokenizer: Any = None
    hub_classes: list[str] | None = None  # Those of the hub's trained head, even if it is replaced.


def check_takes_labels(model: str, output: Output | None) -> None:
    """Refuse to make a classifier of a model that was trained to give something else."""
    if task := {"scores": "regress", "labels": "multilabel", "tokens": "tag"}.get(str(output)):
        raise InputError(
            f"{model} gives {OUTPUTS[str(output)]}, not {OUTPUTS['classes']}. Pass --task {task} with labels "
            "for that, or --task match to keep its answers."
        )


@contextmanager
def fetching(what: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each hub client has its own family of errors.
        raise_if_out_of_memory(error)
        raise InputError(
            f"Could not load {what} ({first_line(error)}). Check the name and the network connection."
        ) from error
