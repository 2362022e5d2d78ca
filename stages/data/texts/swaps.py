"""Augmenting texts: rare tokens give way to random ones, and the teacher says what the new text holds.

A tagger is mostly asked about names that it has not seen, and a few thousand texts cannot teach those back.
"""

from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from infoprune.forward.padding import MASK, Padded

from ...workers.seeds import Key, generator
from ..splits import NO_TOKEN, Tagged
from .tokens import Tokens

_HALF_AT = 3  # A token that the texts hold so often is swapped half of the time.


class Swaps:
    def __init__(self, tokens: Tokens) -> None:
        self.ordinary = np.setdiff1d(np.arange(tokens.known), tokens.special)
        counts = np.bincount(tokens.values["input_ids"], minlength=max(tokens.fillers.values()) + 1)
        self.chances = _HALF_AT / (_HALF_AT + counts) * np.isin(np.arange(len(counts)), self.ordinary)

    def __call__(self, inputs: Padded, labels: Any, positions: np.ndarray, key: Key) -> tuple[Padded, Any]:
        """A text's draws depend on its position and the key alone. A word that changes loses its tag."""
        before = inputs["input_ids"].cpu().numpy()
        ids, labels = before.copy(), copy(labels)
        for row, (position, length) in enumerate(zip(positions, inputs[MASK].sum(1).tolist(), strict=True)):
            rng = generator(*key, position)
            places = np.flatnonzero(rng.random(length) < self.chances[before[row, :length]])
            ids[row, places] = rng.choice(self.ordinary, len(places))
            if isinstance(own := labels[row], Tagged):
                labels[row] = replace(own, starts=np.where(np.isin(own.starts, places), NO_TOKEN, own.starts))
        return Padded(inputs, input_ids=torch.from_numpy(ids).to(inputs[MASK].device)), labels
