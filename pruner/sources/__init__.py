"""Building a model from its name."""

from collections.abc import Callable

from ..errors import InputError, suggestion
from .cifar import BUILT_IN
from .code import from_code
from .hubs import from_timm, from_torchvision, torchvision_names
from .hugging_face import from_hugging_face
from .request import Built, Request

HUBS: dict[str, Callable[[str, Request], Built]] = {"timm": from_timm, "hf": from_hugging_face}


def is_own_code(source: str) -> bool:
    return ":" in source and source.partition(":")[0] not in HUBS


def build(source: str, request: Request) -> Built:
    """Build the model that `source` names, as `--model` takes it, for the classes in `request`."""
    hub, _, name = source.partition(":")
    if source in BUILT_IN:
        return Built(BUILT_IN[source](request.classes or 10, request.channels))
    if is_own_code(source):
        return from_code(source, request)
    if name:
        return HUBS[hub](name, request)
    if source in torchvision_names():
        return from_torchvision(source, request)
    raise InputError(
        f"There is no model {source!r}.{suggestion(source, [*BUILT_IN, *torchvision_names()])} Give a "
        "built-in or torchvision name, timm:NAME, hf:NAME, file.py:factory or a run's folder."
    )
