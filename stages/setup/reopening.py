"""A run's own samples, read again after the run."""

from typing import Any

import torch

from infoprune.errors import InputError
from infoprune.runs.reader import RunFiles
from infoprune.runs.records import Signature
from infoprune.runs.tokenizers import load_tokenizer

from ..config.fields import IN_MEMORY
from ..config.grants import granted_dir
from ..config.settings import Config
from ..data.feed import Feed
from ..data.reading import read_data
from ..data.texts.tokens import tokenised
from .samples import as_prepared_by, in_model_order, prepared, prepared_like


def reopened(files: RunFiles, places: dict[str, Any], device: torch.device) -> dict[str, Feed]:
    """The splits as the run had them. `places` are data settings that differ, such as where it is now."""
    run = files.run()
    places = {"data_dir": granted_dir(run.config["data_dir"])} | places
    config, taken = Config.of(run.config | places), run.preprocessing
    if IN_MEMORY in (config.dataset.data, config.dataset.val, config.dataset.test):
        raise InputError("This run's data was passed from Python. Give the samples with --data.")
    data = read_data(config.dataset, {}, task=run.task, texts=run.noun == "texts")
    if isinstance(taken, Signature) and taken.max_length:
        data, _ = tokenised(data, load_tokenizer(files), taken)
    if data.classes and not config.dataset.classes:
        data = in_model_order(data, len(run.classes), run.classes, run.classes)
    if teacher := files.teacher():
        theirs = as_prepared_by(teacher, config.dataset, data, device)
        return prepared_like(theirs, config.dataset, data, taken, device).feeds
    return prepared(config.dataset, data, taken, config.run.seed, device).feeds
