"""A tagger with no labels. Most tokens are outside any entity, so agreement is on the entities."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from infoprune.errors import InputError
from infoprune.forward.padding import MASK, real_rows
from infoprune.runs.records import Signature

from ..judge.collapse import class_failure
from .classify import likeliest, softmax_divergence
from .match import Match

_NO_TOKEN = -1
_TAG = re.compile(r"([BIELSU])[-_](.+)")


class MatchEntities(Match):
    """Agreement is the F1 of the entities: one counts if its ends and its type stay the same."""

    matches, gives_logits, goal = "tokens", True, "find the entities that the starting model finds"
    columns = ("token", "label", "probability")

    @property
    def longest(self) -> int:
        """Text, in tokens; 0 if the model takes none."""
        if not isinstance(self.taken, Signature):
            return 0
        return self.taken.max_length or next(
            (each.shape[0] for each in self.taken.tensors if each.name == MASK), 0
        )

    def check(self, labels: Any = None) -> None:
        if not self.longest:
            super().check()

    def distillation_loss(self, output: Tensor, teacher_output: Tensor, temperature: float) -> Tensor:
        return softmax_divergence(output, teacher_output, temperature)

    def answers(self, output: Tensor, mask: Tensor | None) -> Tensor:
        assert mask is not None
        tags = torch.full((len(output), self.longest), _NO_TOKEN, device=output.device)
        tags[:, : mask.shape[1]][mask] = real_rows(output, mask).argmax(1)
        return tags

    def reference(self, answers: np.ndarray) -> np.ndarray:
        labels = answers.astype(np.int64)
        if not any(self._entities(labels, labels)):
            raise InputError("The tagger finds no entity in the held-out texts. Give texts that it is for.")
        return labels

    def quality(self, answers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        pairs = list(zip(self._entities(answers, labels), self._entities(labels, labels), strict=True))
        differing = np.array([len(found ^ wanted) for found, wanted in pairs])
        return 100 * (1 - differing / np.mean([len(found) + len(wanted) for found, wanted in pairs]))

    def failure(self, answers: np.ndarray, start: np.ndarray, labels: np.ndarray) -> str | None:
        real = labels != _NO_TOKEN
        return class_failure(labels[real], start[real], answers[real], self.classes)

    def predictions(self, output: Tensor, tokens: list[str | None]) -> list[list[Any]]:
        rows = zip(tokens, likeliest(output[0].softmax(1), self.classes), strict=True)
        return [[token, *row] for token, row in rows if token is not None]

    def _entities(self, tags: np.ndarray, labels: np.ndarray) -> list[set[tuple[int, int, str]]]:
        """Each text's. The outside tag is O, or else one that most of the starting model's tokens have."""
        counts = np.bincount(labels[labels != _NO_TOKEN])
        common = self.classes[counts.argmax()] if counts.sum() > counts.max() > counts.sum() / 2 else None
        outside = next((name for name in self.classes if name.upper() == "O"), common)
        names = [[self.classes[int(tag)] for tag in row if tag != _NO_TOKEN] for row in tags]
        return [entities_in(each, outside) for each in names]


def entities_in(tags: list[str], outside: str | None) -> set[tuple[int, int, str]]:
    """Each one's first and last token and type, by the IOB schemes. A tag with no prefix stands alone."""
    found, is_open = list[tuple[int, int, str]](), False
    for position, tag in enumerate(tags):
        prefix, kind = match.groups() if (match := _TAG.fullmatch(tag)) else ("S", tag)
        if is_open and prefix in "IEL" and found[-1][2] == kind:
            found[-1] = found[-1][0], position, kind
        elif tag != outside:
            found.append((position, position, kind))
        is_open = prefix in "BI"
    return set(found)
