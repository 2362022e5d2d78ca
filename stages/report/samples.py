"""Samples whose answer the result has changed. They are the user's own, so they are shown only on request."""

import base64
import io
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from infoprune.errors import InputError
from infoprune.runs.reader import RunFiles
from infoprune.runs.records import Preprocessing

from ..data.feed import Feed
from ..judge.collapse import answers_around
from ..setup.reopening import reopened

_MOST = 12
_THUMBNAIL = 96
_LONGEST_TEXT = 300


class Changed(NamedTuple):
    sample: str
    label: int
    before: int
    after: int
    thumbnail: str | None  # A JPEG, in base64.


def changed_samples(folder: RunFiles, places: dict[str, Any]) -> list[Changed]:
    """An even spread of them, from the run's data. `places` say where that is, if it has moved."""
    stage = folder.result_stage() or 0
    if not (stage or folder.teacher()) or not folder.has(stage, "predictions.npy"):
        raise InputError("--samples needs a finished cut of a model that gives one class for each sample.")
    feeds = reopened(folder, places, torch.device("cpu"))
    feed = feeds[split := "test" if "test" in feeds else "val"]
    if feed.split.fingerprint() != folder.run().fingerprints.get(split):
        raise InputError(f"The {split} data has changed since the run, so its samples cannot be shown.")
    labels, before, after = answers_around(folder, stage)
    positions = np.flatnonzero(before != after)
    positions = positions[np.linspace(0, len(positions), min(_MOST, len(positions)), False, dtype=int)]
    found = []
    for position in positions.tolist():
        name = feed.split.samples.describe(int(feed.split.rows[position]))[:_LONGEST_TEXT]
        label, first, last = (int(each[position]) for each in (labels, before, after))
        found.append(Changed(name, label, first, last, _thumbnail(feed, position)))
    return found


def _thumbnail(feed: Feed, position: int) -> str | None:
    if not isinstance(feed.preprocessing, Preprocessing) or feed.split.samples.normalised:
        return None
    pixels = feed.reader.read(feed.split.rows[[position]], ())[0].cpu()
    if len(pixels) not in (1, 3) or pixels.dtype != torch.uint8:
        return None
    pixels = (pixels.flip(0) if feed.preprocessing.bgr else pixels).expand(3, -1, -1)
    image, buffer = Image.fromarray(pixels.permute(1, 2, 0).numpy()), io.BytesIO()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(buffer, "JPEG", quality=85)
    return base64.b64encode(buffer.getvalue()).decode()
