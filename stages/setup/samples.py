"""From the data as it was read to the splits that a run trains and measures on."""

from typing import NamedTuple

import torch

from infoprune.runs.records import Preprocessing, Signature

from ..data.classes import in_class_order, matched_to_model
from ..data.config import DataConfig
from ..data.feed import Feed, open_feeds
from ..data.reading import data_home, with_validation
from ..data.splits import Data


class Prepared(NamedTuple):
    data: Data
    feeds: dict[str, Feed]
    copies: dict[str, int]  # By held-out split: the samples that were left out as copies.


def prepared(
    config: DataConfig, data: Data, taken: Preprocessing | Signature, seed: int, device: torch.device
) -> Prepared:
    data = with_validation(data, config.val_share, seed)
    return Prepared(
        data, open_feeds(data.splits, taken, data_home(config), device, config.loader_workers), {}
    )


def in_model_order(data: Data, outputs: int, names: list[str] | None, stored: list[str] | None) -> Data:
    """Number the classes as the model does. A run that has begun has `stored` its order."""
    if stored and set(data.classes) <= set(stored):
        return in_class_order(data, stored, "the run")
    return matched_to_model(data, outputs, names)
