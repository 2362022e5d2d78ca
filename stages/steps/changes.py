"""Samples whose answer a stage has changed, kept in a form that the report can show."""

import base64
import io

import numpy as np
import torch
from PIL import Image

from infoprune.saved.records import Changed, Preprocessing

from ..data.feed import Feed

_MOST = 12
_THUMBNAIL = 96
_LONGEST_TEXT = 300


def changed_samples(feed: Feed, before: np.ndarray, after: np.ndarray) -> list[Changed]:
    """An even spread of them. Both arrays are as `predictions.npy`."""
    positions = np.flatnonzero(before[:, 1] != after[:, 1])
    positions = positions[np.linspace(0, len(positions), min(_MOST, len(positions)), False, dtype=int)]
    found = []
    for position in positions.tolist():
        name = feed.split.samples.describe(int(feed.split.rows[position]))[:_LONGEST_TEXT]
        (label, first), (_, last) = before[position].tolist(), after[position].tolist()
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
