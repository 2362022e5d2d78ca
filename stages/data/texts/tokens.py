"""From texts to the model's tokens."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np
import torch

from infoprune.errors import InputError
from infoprune.forward.padding import MASK, Padded
from infoprune.runs.records import InputTensor, Signature
from infoprune.runs.tokenizers import padding_id

from ...console import warn
from ..splits import NO_TOKEN, Data, Reader, Samples, Split
from ..tables.lists import Words, words_of

USUAL_LENGTH = 32  # Where no data tells.
_SHORTEST = 4  # A length of 1 would be fixed in an export, also that of an example's padded half.
_CHUNK = 2048


@dataclass(eq=False)
class Texts(Samples[Signature]):
    """Each sample is one text, or two."""

    texts: list[tuple[str, ...]]
    normalised = True

    def __len__(self) -> int:
        return len(self.texts)

    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.texts).encode()).hexdigest()

    def open(self, preprocessing: Signature, cache: Path, device: torch.device) -> Reader:
        raise AssertionError("Texts are opened as Tokens.")


class Tokens(Samples[Signature]):
    normalised = True

    def __init__(self, texts: list[tuple[str, ...]], tokenizer: Any, taken: Signature) -> None:
        assert taken.max_length
        self.texts, self.max_length = texts, taken.max_length
        names = [each.name for each in taken.tensors if each.name != MASK]
        parts, lengths, self.truncated = {name: list[np.ndarray]() for name in names}, [], 0
        for start in range(0, len(texts), _CHUNK):
            chunk = texts[start : start + _CHUNK]
            encoded = _encoded(tokenizer, chunk, taken.prompt, taken.max_length)
            own = [len(ids) for ids in encoded["input_ids"]]
            if full := [each for each, length in zip(chunk, own, strict=True) if length == taken.max_length]:
                longer = _encoded(tokenizer, full, taken.prompt, taken.max_length + 1)["input_ids"]
                self.truncated += sum(len(ids) > taken.max_length for ids in longer)
            lengths += own
            for name in names:
                parts[name].append(np.fromiter(chain.from_iterable(encoded[name]), np.int32))
        self.values = {name: np.concatenate(each) for name, each in parts.items()}
        self.lengths = np.array(lengths)
        self.starts = np.cumsum(lengths) - self.lengths
        self.order = [each.name for each in taken.tensors]
        self.fillers = dict.fromkeys(names, 0) | {"input_ids": padding_id(tokenizer)}
        self.faults = self._faults(tokenizer)
        self.special = tokenizer.all_special_ids
        self.known = min(len(tokenizer), getattr(tokenizer, "embedded", {}).get("input_ids", len(tokenizer)))

    def _faults(self, tokenizer: Any) -> dict[int, str]:
        """By row, what the model has no embedding for."""
        faults = {}
        for name, size in getattr(tokenizer, "embedded", {}).items():
            values = self.values.get(name, np.empty(0))
            for place in np.flatnonzero(values >= size):
                token = tokenizer.convert_ids_to_tokens(int(values[place]))
                what = f"the token {token!r}" if name == "input_ids" else "a second text"
                faults[int(self.starts.searchsorted(place, "right")) - 1] = what
        return faults

    def check(self, rows: Iterable[int]) -> None:
        for row in (row for row in rows if row in self.faults):
            raise InputError(
                f"The model has no embedding for {self.faults[row]}, in {shorten(self.describe(row), 80)!r}. "
                "Its tokenizer does not fit it: save the model's own, or resize its embeddings."
            )

    def __len__(self) -> int:
        return len(self.starts)

    def describe(self, row: int) -> str:
        return " | ".join(self.texts[row])

    def warn_if_truncated(self, kind: str) -> None:
        if self.truncated:
            share = f"{self.truncated:,} of the {len(self):,} {kind} texts"
            warn(f"{share} are cut off at {self.max_length} tokens.")

    def fingerprint(self) -> str:
        arrays = (np.diff(self.starts), *self.values.values())
        return hashlib.sha256(b"".join(each.astype("<i4").tobytes() for each in arrays)).hexdigest()

    def open(self, preprocessing: Signature, cache: Path, device: torch.device) -> Reader:
        return Reader(lambda rows, _key: self.padded(rows), False, self._digests)

    def padded(self, rows: np.ndarray) -> Padded:
        assert self.lengths is not None
        self.check(rows)
        steps = np.arange(self.lengths[rows].max())
        real = steps < self.lengths[rows, None]
        places = (self.starts[rows, None] + steps) * real
        arrays = {
            name: np.where(real, each[places], self.fillers[name]) for name, each in self.values.items()
        }
        return Padded({name: torch.from_numpy(arrays.get(name, real)).long() for name in self.order})

    def _digests(self, rows: np.ndarray) -> list[int]:
        assert self.lengths is not None
        spans = zip(self.starts[rows], self.lengths[rows], strict=True)
        return [hash(self.values["input_ids"][start : start + length].tobytes()) for start, length in spans]


def _encoded(tokenizer: Any, texts: list[tuple[str, ...]], prompt: str, max_length: int) -> Any:
    texts = [(prompt + first, *rest) for first, *rest in texts]
    # Half of a surrogate pair, which JSON can hold, would stop the tokenizer.
    columns = ([text.encode(errors="replace").decode() for text in each] for each in zip(*texts, strict=True))
    return tokenizer(*columns, truncation=True, max_length=max_length, return_attention_mask=False)


def signature_of(tokenizer: Any, max_length: int | None, prompt: str = "") -> Signature:
    if max_length and max_length > tokenizer.model_max_length:
        raise InputError(
            f"--max-length {max_length} is over the model's {tokenizer.model_max_length} tokens."
        )
    longest = max_length or tokenizer.model_max_length
    names = dict.fromkeys(["input_ids", MASK, *tokenizer.model_input_names])
    tensors = (InputTensor(name, (min(longest, USUAL_LENGTH),), "int64") for name in names)
    return Signature(tuple(tensors), by_name=True, max_length=longest, prompt=prompt)


def words_in(text: str, tokenizer: Any) -> list[str]:
    """Give the words that the text was given as, or else those that the tokenizer splits it into."""
    if isinstance(text, Words):
        return text.words
    encoded = tokenizer(text.encode(errors="replace").decode(), verbose=False)
    spans = (encoded.word_to_chars(word) for word in dict.fromkeys(encoded.word_ids()) if word is not None)
    return [word for start, end in spans if (word := text[start:end].strip())]


def first_tokens(text: str, words: list[str], tokenizer: Any, taken: Signature) -> np.ndarray:
    """Give the place of each word's first token, or NO_TOKEN if it has none or is cut off."""
    if not tokenizer.is_fast:
        raise InputError(
            "Tags need a fast tokenizer, which tells each token's word. Save the model with one."
        )
    assert taken.max_length
    encoded = _encoded(tokenizer, [(text,)], taken.prompt, taken.max_length).encodings[0]
    ends, at = [], 0
    for word in words:
        ends.append(len(taken.prompt) + (at := text.index(word, at) + len(word)))
    # A space belongs to the word after it, as it does in a token.
    owners = np.searchsorted(ends, [start for start, _ in encoded.offsets], "right")
    starts = np.full(len(words) + 1, NO_TOKEN)
    for token, (part, (_, end)) in reversed(
        [*enumerate(zip(encoded.sequence_ids, encoded.offsets, strict=True))]
    ):
        if part is not None and end >= len(taken.prompt) + bool(taken.prompt):
            starts[owners[token]] = token
    return starts[:-1]


def _texts_of(split: Split) -> list[tuple[str, ...]]:
    assert isinstance(split.samples, (Texts, Tokens))
    return split.samples.texts


def _aligned(split: Split, tokenizer: Any, taken: Signature) -> Split:
    assert split.targets is not None
    texts = (_texts_of(split)[row][0] for row in split.rows)
    starts = (first_tokens(text, words_of(text), tokenizer, taken) for text in texts)
    tagged = (replace(each, starts=own) for each, own in zip(split.targets, starts, strict=True))
    return replace(split, targets=np.fromiter(tagged, object))


def _one_by_one(split: Split, prompts: tuple[str, ...]) -> Split:
    """For an embedder, make each query and each of its passages a sample, with its prompt."""
    assert split.targets is not None
    pairs, firsts = _texts_of(split), np.unique(split.targets["query"], return_index=True)[1]
    texts: list[tuple[str, ...]] = [(prompts[0] + pairs[row][0],) for row in split.rows[firsts]]
    texts += [(prompts[1] + pairs[row][1],) for row in split.rows]
    targets = np.concatenate([split.targets[firsts], split.targets])
    targets["is_query"][: len(firsts)] = True
    return replace(Split.whole(Texts(texts), np.zeros(len(texts))), targets=targets)


def tokenised(data: Data, tokenizer: Any, taken: Signature) -> tuple[Data, Signature]:
    """Also the signature, with the mean length of the held-out texts, or else of the training texts."""
    splits, means, widths = {}, {}, set()
    for name, given in data.splits.items():
        split = _one_by_one(given, taken.prompts) if taken.prompts else given
        split = _aligned(split, tokenizer, taken) if data.task == "tag" else split
        tokens = Tokens(_texts_of(split), tokenizer, taken)
        tokens.check(sorted(tokens.faults))
        tokens.warn_if_truncated(name)
        splits[name] = replace(split, samples=tokens)
        means[name] = len(tokens.values["input_ids"]) / len(tokens)
        widths.add(len(tokens.texts[0]))
    if len(widths) > 1:
        raise InputError("Some splits hold single texts and others pairs. Give them all in one form.")
    mean = next(means[name] for name in ("val", "train", "test") if name in means)
    tensors = (replace(each, shape=(max(_SHORTEST, round(mean)),)) for each in taken.tensors)
    return replace(data, splits=splits), replace(taken, tensors=tuple(tensors), pairs=widths == {2})
