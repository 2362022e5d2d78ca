"""From the data as it was read to the splits that a run trains and measures on."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from infoprune.runs.reader import RunFiles
from infoprune.runs.records import Preprocessing, Signature
from infoprune.runs.tokenizers import load_tokenizer

from ..data.classes import in_class_order, matched_to_model
from ..data.config import DataConfig
from ..data.feed import Feed, open_feeds
from ..data.holding_out import held_out
from ..data.reading import data_home
from ..data.splits import Data
from ..data.texts.tokens import tokenised


class Prepared(NamedTuple):
    data: Data
    feeds: dict[str, Feed]
    copies: dict[str, int]  # By held-out split: the samples that were left out as copies.


def prepared(
    config: DataConfig, data: Data, taken: Preprocessing | Signature, seed: int, device: torch.device
) -> Prepared:
    """Open the samples, leave out held-out copies, and cut a validation split if there is none."""
    if isinstance(taken, Preprocessing):
        taken = replace(taken, white=data.any_samples.white)
    feeds = open_feeds(data.splits, taken, data_home(config), device, config.loader_workers)
    digests = None if config.keep_copies else {name: feed.digests() for name, feed in feeds.items()}
    data, copies = held_out(data, digests, config.val_share, seed)
    readers = {feed.split.samples: feed for feed in feeds.values()}
    feeds = {name: replace(readers[split.samples], split=split) for name, split in data.splits.items()}
    return Prepared(data, feeds, copies)


def as_prepared_by(files: RunFiles, config: DataConfig, data: Data, device: torch.device) -> Prepared:
    """The samples as that run would read them and hold them out."""
    run = files.run()
    if isinstance(taken := run.preprocessing, Signature) and taken.max_length:
        data, taken = tokenised(data, load_tokenizer(files), taken)
    if data.classes and not config.classes:
        data = in_model_order(data, len(run.classes), run.classes, run.classes)
    config = config.model_copy(update={name: run.config.get(name) for name in ("val_share", "keep_copies")})
    return prepared(config, data, taken, run.config["seed"], device)


def prepared_like(
    other: Prepared, config: DataConfig, data: Data, taken: Preprocessing | Signature, device: torch.device
) -> Prepared:
    """With the held-out samples of `other`, so that neither model is judged on what it was trained on."""
    splits = {}
    for name, split in other.data.splits.items():
        own = data.splits["train" if name == "val" and other.data.val_is_cut else name]
        splits[name] = own.subset(np.isin(own.rows, split.rows))
    found = prepared(config, replace(data, splits=splits), taken, 0, device)
    copies = dict(Counter(other.copies) + Counter(found.copies))
    return Prepared(replace(found.data, val_is_cut=other.data.val_is_cut), found.feeds, copies)


def in_model_order(data: Data, outputs: int, names: list[str] | None, stored: list[str] | None) -> Data:
    """Number the classes as the model does. A run that has begun has `stored` its order."""
    if stored and set(data.classes) <= set(stored):
        return in_class_order(data, stored, "the run")
    if not data.numbered and stored == [str(number) for number in range(len(data.classes))]:
        return replace(data, classes=stored)  # The run knows them by their numbers.
    return matched_to_model(data, outputs, names)
