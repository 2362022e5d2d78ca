"""The settings of the starting model."""

from typing import Annotated

from pydantic import Field, StrictBool
from pydantic.types import PositiveFloat, PositiveInt

from ..config.fields import Component, setting


class ModelConfig(Component):
    """model"""

    model: str | None = setting(
        None,
        "start",
        "resnet20/32/44/56/110/164, densenet40/100, a torchvision name, timm:NAME, hf:NAME, "
        "file.py:factory, package.module:factory, or an earlier run's folder (default: resnet20)",
    )
    weights: str | None = setting(
        None, "start", "checkpoint file or URL; for a torchvision model also a tag such as DEFAULT"
    )
    teacher: str | None = setting(
        None,
        "start",
        "a run of a larger model: its stage 0 teaches, and --speedup, --max-drop and the verdict count "
        "against it",
        "RUN",
    )
    allow_pickle: StrictBool = setting(
        False, None, "read a checkpoint of pickled objects, which can run code"
    )
    architecture: str | None = setting(
        None, None, "file.py:factory of the unpruned model, to open a run made from your own code"
    )
    main_output: str | None = setting(
        None, "start", "which of several outputs counts, by its name or its number from 1", "NAME|N"
    )
    image_size: tuple[PositiveInt, ...] | None = setting(
        None, "start", "side, or height and width (default: the hub model's, else the data's)"
    )
    mean: tuple[float, ...] | None = setting(None, "start", "subtracted from pixels scaled to [0, 1]")
    std: tuple[PositiveFloat, ...] | None = setting(None, "start", "what pixels are then divided by")
    max_length: Annotated[int, Field(ge=8)] | None = setting(
        None, "start", "tokens at which a text is cut off (default: the most that the model takes)"
    )
