"""A tag for each word. Most words are outside any entity, so the entities are what counts."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from infoprune.errors import InputError
from infoprune.forward.padding import MASK, real_rows
from infoprune.runs.records import Signature

from ..console import warn
from ..data.splits import NO_TOKEN, Tagged
from ..judge.collapse import collapse_among
from . import pseudo_values
from .classify import likeliest, softmax_divergence
from .task import Task, rarest

_TAG = re.compile(r"([BIELSU])[-_](.+)")
_HARDLY_ANY = 10  # Points of F1.
Entities = set[tuple[int, int, str]]


class Tag(Task):
    """`labels` are `Tagged`. An entity is found if its ends and its type are right."""

    metric, output, gives_logits, goal = "F1", "tokens", True, "find each text's entities"
    swaps, columns = True, ("token", "label", "probability")

    @property
    def longest(self) -> int:
        """Text, in tokens; 0 if the model takes none."""
        if not isinstance(self.taken, Signature):
            return 0
        return self.taken.max_length or next(
            (each.shape[0] for each in self.taken.tensors if each.name == MASK), 0
        )

    def check(self, labels: Any = None) -> None:
        self.check_outputs(len(self.classes), "tags", axes=3)
        if all(name.isdecimal() for name in self.classes):
            raise InputError(
                "The tags are numbers, which do not tell where an entity begins. Give their names in order, "
                "as --classes O,B-PER,I-PER,… or in a file with one a line."
            )

    def loss(self, output: Tensor, labels: np.ndarray) -> Tensor:
        texts, tokens, tags = torch.from_numpy(Tagged.joined(labels)).to(output.device)
        return functional.cross_entropy(output[texts, tokens], tags, reduction="sum") / max(1, len(tags))

    def distillation_loss(self, output: Tensor, teacher_output: Tensor, temperature: float) -> Tensor:
        return softmax_divergence(output, teacher_output, temperature)

    def answers(self, output: Tensor, mask: Tensor | None) -> Tensor:
        assert mask is not None
        tags = torch.full((len(output), self.longest), NO_TOKEN, device=output.device)
        tags[:, : mask.shape[1]][mask] = real_rows(output, mask).argmax(1)
        return tags

    def quality(self, answers: np.ndarray, labels: np.ndarray) -> np.ndarray:
        pairs = list(zip(self.found(answers, labels), self.wanted(labels), strict=True))
        counts = np.array([(2 * len(found & wanted), len(found) + len(wanted)) for found, wanted in pairs])
        if not any(wanted for _, wanted in pairs):
            raise InputError("The held-out texts hold no entity. Raise --val-share, or give --val.")
        return 100 * pseudo_values.of_ratio(*counts.T)

    def other_metrics(self, answers: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        from sklearn.metrics import precision_recall_fscore_support

        pairs = zip(self.wanted(labels), self.found(answers, labels), strict=True)
        flags = np.array(
            [(each in wanted, each in found) for wanted, found in pairs for each in wanted | found]
        )
        precision, recall, *_ = precision_recall_fscore_support(*flags.T, average="binary", zero_division=0)
        return {"precision": 100 * precision, "recall": 100 * recall}

    def failure(self, answers: np.ndarray, start: np.ndarray, labels: np.ndarray) -> str | None:
        wanted = self.wanted(labels)
        before, after = (
            [*map(set.intersection, self.found(each, labels), wanted)] for each in (start, answers)
        )
        sizes, before, after = (self._by_type(each).sum(0) for each in (wanted, before, after))
        return collapse_among(sizes, before, after, self._types)

    def groups(self, labels: np.ndarray) -> np.ndarray | None:
        return rarest(self._by_type(self.wanted(labels)) > 0)

    def warn_of_start(self, metric: float) -> None:
        if metric < _HARDLY_ANY:
            warn(f"The model's F1 is only {metric:.1f}. A likely cause is the order of the tags (--classes).")

    def predictions(self, output: Tensor, tokens: list[str | None]) -> list[list[Any]]:
        rows = zip(tokens, likeliest(output[0].softmax(1), self.classes), strict=True)
        return [[token, *row] for token, row in rows if token is not None]

    def wanted(self, labels: np.ndarray) -> list[Entities]:
        outside = self._outside(labels)
        return [entities_in([self.classes[tag] for tag in each.tags], outside) for each in labels]

    def found(self, answers: np.ndarray, labels: np.ndarray) -> list[Entities]:
        """A word that was cut off is outside, so its entity counts as missed."""
        outside = self._outside(labels)
        return [
            entities_in(
                [outside if at == NO_TOKEN else self.classes[int(row[at])] for at in each.starts], outside
            )
            for row, each in zip(answers, labels, strict=True)
        ]

    def _outside(self, labels: np.ndarray) -> str:
        """The outside tag is O, or else one that most words have."""
        counts = np.bincount(np.concatenate([each.tags for each in labels]))
        common = self.classes[counts.argmax()] if counts.sum() > counts.max() > counts.sum() / 2 else ""
        return next((name for name in self.classes if name.upper() == "O"), common)

    @property
    def _types(self) -> list[str]:
        return sorted({_parts(name)[1] for name in self.classes})

    def _by_type(self, texts: list[Entities]) -> np.ndarray:
        """Count each text's entities of each type."""
        types = self._types
        counts = np.zeros((len(texts), len(types)), np.int64)
        for row, entities in enumerate(texts):
            np.add.at(counts[row], [types.index(kind) for *_, kind in entities], 1)
        return counts


def _parts(tag: str) -> tuple[str, str]:
    return (match[1], match[2]) if (match := _TAG.fullmatch(tag)) else ("S", tag)


def entities_in(tags: list[str], outside: str) -> Entities:
    """Each one's first and last word and type, as conlleval finds them. A tag with no prefix stands alone."""
    from seqscore.encoding import get_encoding

    # Of the schemes, seqscore can mend only IOB2 where a model has broken its rules.
    scheme, plain, is_open = get_encoding("BIO"), [], False
    for tag in tags:
        prefix, kind = _parts(tag)
        plain.append("O" if tag == outside else f"{'I' if is_open and prefix in 'IEL' else 'B'}-{kind}")
        is_open = prefix in "BI"
    mentions = scheme.decode_labels(scheme.repair_labels(plain, "conlleval"))
    return {(each.span.start, each.span.end - 1, each.type) for each in mentions}
