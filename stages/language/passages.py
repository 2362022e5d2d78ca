"""From documents to passages: runs of tokens, of which some count."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import torch

from infoprune.errors import InputError
from infoprune.forward.padding import MASK, Padded
from infoprune.language.head import LABELS, UNCOUNTED
from infoprune.runs.records import Signature

from ..data.splits import Reader, Samples, digest_of
from .documents import Chat

_MARK = "\ue000"  # A private character, which stands in a template for an answer.
_PIECE = 2**16  # Characters. A tokenizer takes much memory for one long text.


class Passage(NamedTuple):
    ids: np.ndarray
    counted: np.ndarray  # Whether each token is to be predicted. The first never is.

    @classmethod
    def of(cls, given: Sequence[int], answer: Sequence[int] = ()) -> "Passage":
        ids = np.array([*given, *answer], np.int32)
        return cls(ids, np.arange(len(ids)) >= len(given))

    def cut(self, length: int) -> "Passage":
        return Passage(self.ids[:length], self.counted[:length])


def batch_of(passages: Sequence[Passage], device: torch.device | None = None) -> Padded:
    arrays = np.zeros((3, len(passages), max(len(each.ids) for each in passages)), np.int64)
    ids, mask, labels = arrays
    labels[:] = UNCOUNTED
    for row, (own, counted) in enumerate(passages):
        ids[row, : len(own)], mask[row, : len(own)] = own, 1
        labels[row, : len(own) - 1] = np.where(counted, own, UNCOUNTED)[1:]
    return Padded(zip(("input_ids", MASK, LABELS), torch.from_numpy(arrays).to(device), strict=True))


def grouped(passages: Sequence[Passage], tokens: int = 1024) -> list[list[int]]:
    """Positions of passages of about one length, with up to so many tokens in a group."""
    groups: list[list[int]] = []
    for position in sorted(range(len(passages)), key=lambda each: len(passages[each].ids)):
        if not groups or (len(groups[-1]) + 1) * len(passages[position].ids) > tokens:
            groups.append([])
        groups[-1].append(position)
    return groups


@dataclass(eq=False)
class Passages(Samples[Signature]):
    passages: list[Passage]
    general: Sequence[Passage] = ()  # Beside held-out ones: text that the starting model wrote.

    normalised = True

    def __post_init__(self) -> None:
        self.lengths = np.array([len(each.ids) for each in self.passages])

    def __len__(self) -> int:
        return len(self.passages)

    def fingerprint(self) -> str:
        return hashlib.sha256(b"".join(map(_content, self.passages))).hexdigest()

    def open(self, preprocessing: Signature, cache: Path, device: torch.device) -> Reader:
        return Reader(
            lambda rows, _key: batch_of([self.passages[each] for each in rows]),
            False,
            lambda rows: [digest_of(_content(self.passages[each])) for each in rows],
        )


def _content(passage: Passage) -> bytes:
    return passage.ids.astype("<i4").tobytes() + passage.counted.tobytes()


def encoded(tokenizer: Any, text: str, **options: Any) -> Any:
    # Half of a surrogate pair, which JSON can hold, would stop the tokenizer.
    return tokenizer(
        text.encode(errors="replace").decode(), add_special_tokens=False, verbose=False, **options
    )


def opening(tokenizer: Any) -> list[int]:
    """The token that the tokenizer puts before any text, if it has one."""
    return [each for each in tokenizer("a")["input_ids"][:1] if each == tokenizer.bos_token_id]


def packed(texts: Sequence[str], tokenizer: Any) -> list[int]:
    """The texts one after another, each with the token for its end."""
    end, ids = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id], list[int]()
    for text in texts:
        pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
        ids += chain(*(encoded(tokenizer, each)["input_ids"] for each in pieces), end)
    return ids


def windows(ids: list[int], tokenizer: Any, length: int) -> list[Passage]:
    first = opening(tokenizer)
    runs = (
        first + ids[start : start + length - len(first)] for start in range(0, len(ids), length - len(first))
    )
    return [Passage.of(each[:1], each[1:]) for each in runs if len(each) > 1]


def from_chat(chat: Chat, tokenizer: Any, asks: bool = False) -> Passage:
    """In the model's chat template, or with none, a turn a line. Each answer counts, with its end.

    If the chat `asks`, or has no answer, the passage ends where the next one would begin.
    """
    answers = [each.content for each in chat.turns if each.role == "assistant"]
    if tokenizer.chat_template:
        (text, *rest), first = _templated(chat, tokenizer, asks or not answers).split(_MARK), []
    else:
        lines = [
            _MARK + (tokenizer.eos_token or "\n") if role == "assistant" else f"{own}\n"
            for role, own in chat.turns
        ]
        (text, *rest), first = "".join(lines).split(_MARK), opening(tokenizer)
    if len(rest) != len(answers):
        raise InputError("The model's chat template leaves out or repeats some answers.")
    spans = []
    for answer, after in zip(answers, rest, strict=True):
        spans.append((len(text), len(text) + len(answer)))
        text += answer + after
    tokens = encoded(tokenizer, text, return_offsets_mapping=True)
    ids, ends = (
        np.array(tokens["input_ids"], np.int32),
        np.array([end for _, end in tokens["offset_mapping"]]),
    )
    counted, special = np.zeros(len(ids), bool), tokenizer.added_tokens_decoder
    for start, stop in spans:
        begin, end = ends.searchsorted([start, stop], "right")
        # A template may put a space before the token that ends a turn.
        end += len(ids) > end + 1 and ids[end] not in special and ids[end + 1] in special
        counted[begin : end + 1] = True
    ids, counted = np.concatenate([first, ids]).astype(np.int32), np.pad(counted, (len(first), 0))
    counted[0] = False
    return Passage(ids, counted).cut(
        np.flatnonzero(counted)[-1] + 1 if counted.any() and not asks else len(ids)
    )


def _templated(chat: Chat, tokenizer: Any, asks: bool) -> str:
    messages = [
        {"role": role, "content": _MARK if role == "assistant" else content.replace(_MARK, "\ufffd")}
        for role, content in chat.turns
    ]
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=asks)
    except jinja2.TemplateError as error:
        raise InputError(f"The model's chat template refuses a chat: {error}") from error


def chat_opening(tokenizer: Any) -> list[int]:
    """What comes before a user's first words."""
    return encoded(tokenizer, _templated(Chat.of("\ue001"), tokenizer, False).partition("\ue001")[0])[
        "input_ids"
    ]


def respelt(passage: Passage, whole: Any, own: Any, kept: np.ndarray) -> Passage:
    """In the ids of a model that has only the `kept` tokens. `whole` is the starting model's tokenizer."""
    ids, counted = list[int](), list[bool]()
    for counts, run in groupby(zip(*passage, strict=True), lambda each: each[1]):
        old = [int(each) for each, _ in run]
        if np.isin(old, kept).all():
            new = kept.searchsorted(old).tolist()
        else:
            new = encoded(own, whole.decode(old, clean_up_tokenization_spaces=False))["input_ids"]
        ids, counted = ids + new, counted + [counts] * len(new)
    return Passage(np.array(ids, np.int32), np.array(counted))
