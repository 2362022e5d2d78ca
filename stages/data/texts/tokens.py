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
from ..splits import Data, Reader, Samples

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


def tokenised(data: Data, tokenizer: Any, taken: Signature) -> tuple[Data, Signature]:
    """Also the signature, with the mean length of the held-out texts, or else of the training texts."""
    splits, means, widths = {}, {}, set()
    for name, split in data.splits.items():
        assert isinstance(split.samples, Texts)
        tokens = Tokens(split.samples.texts, tokenizer, taken)
        tokens.check(sorted(tokens.faults))
        tokens.warn_if_truncated(name)
        splits[name] = replace(split, samples=tokens)
        means[name] = len(tokens.values["input_ids"]) / len(tokens)
        widths.add(len(split.samples.texts[0]))
    if len(widths) > 1:
        raise InputError("Some splits hold single texts and others pairs. Give them all in one form.")
    mean = next(means[name] for name in ("val", "train", "test") if name in means)
    tensors = (replace(each, shape=(max(_SHORTEST, round(mean)),)) for each in taken.tensors)
    return replace(data, splits=splits), replace(taken, tensors=tuple(tensors), pairs=widths == {2})
