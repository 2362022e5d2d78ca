"""Text that the starting model writes: general text, against forgetting, and answers to prompts."""

import io
import json
import re
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from torch import nn

from infoprune.errors import RunError
from infoprune.forward.kernels import FastLinear, FloatAttention
from infoprune.language.building import in_stored_type
from infoprune.language.notes import notes_of
from infoprune.language.running import end_tokens, written
from infoprune.runs.reader import checksum
from infoprune.runs.records import Signature

from ..console import progress
from ..data.feed import Feed
from ..store.atomic import write_atomically
from ..training.step import cpu_has_bf16
from ..workers.group import Workers
from ..workers.process import return_freed_memory
from ..workers.seeds import Draw, generator, globals_restored, seed_globals
from .passages import Passage, chat_opening, encoded, opening
from .samples import LONGEST_ANSWER, passages_of, with_passages

GENERAL_TOKENS = 128
_AT_ONCE = 64
_HELD_OUT = 16  # General texts, for each of the two splits.
_GENERAL_SHARE = 0.4  # Of the training passages.


@dataclass(frozen=True)
class Writer:
    """What it writes follows from the weights and the seed, and is kept only in the cache."""

    model: nn.Module
    weights: str  # Their fingerprint.
    seed: int
    workers: Workers

    def completed(self, feeds: dict[str, Feed], count: int) -> dict[str, Feed]:
        """The feeds with their answers, and with `count` general texts mixed into the training one."""
        taken = next(iter(feeds.values())).preprocessing
        assert isinstance(taken, Signature) and taken.generation and taken.max_length
        if taken.generation.is_narrow:
            return feeds
        length, found, first = min(GENERAL_TOKENS, taken.max_length), {}, next(iter(feeds.values()))
        held_out = self._general(first, 2 * _HELD_OUT, length, 0)  # The same, whatever else is asked for.
        general = {"val": held_out[:_HELD_OUT], "test": held_out[_HELD_OUT:]}
        for name, feed in feeds.items():
            own, others = passages_of(feed), general.get(name) or self._general(feed, count, length, 1)
            if taken.generation.data == "prompts":
                order = generator(self.seed, Draw.WRITING).permutation(len(own))[
                    : 2 * count if name == "train" else None
                ]
                prompts = [own[each].ids.tolist() for each in order]
                answers = self._written(
                    feed, prompts, LONGEST_ANSWER, taken.max_length, end_tokens(self.model)
                )
                own = [Passage.of(*each) for each in zip(prompts, answers, strict=True)]
            if name == "train":
                wanted = max(count, round(len(own) * _GENERAL_SHARE / (1 - _GENERAL_SHARE)))
                own, others = [*own, *islice(cycle(others), wanted)], []
            found[name] = with_passages(feed, own, others)
        return found

    def _general(self, feed: Feed, count: int, length: int, draw: int) -> list[Passage]:
        """Each begins with a common word. With a chat template, every other one is a chat."""
        tokenizer, starts = notes_of(self.model).tokenizer, []
        chat = chat_opening(tokenizer) if tokenizer.chat_template else []
        for number, word in enumerate(generator(self.seed, Draw.WRITING, draw).choice(self._words, count)):
            first = chat if number % 2 and 0 < len(chat) <= length // 2 else opening(tokenizer)
            starts.append(first + encoded(tokenizer, str(word))["input_ids"][: min(4, length // 4)])
        texts = self._written(feed, starts, length, length, [])
        return [Passage.of(*each) for each in zip(starts, texts, strict=True)]

    @cached_property
    def _words(self) -> list[str]:
        tokenizer = notes_of(self.model).tokenizer
        tokens = tokenizer.convert_ids_to_tokens(range(min(len(tokenizer), 12_000)))
        # These two marks stand for the space before a word.
        found = (re.fullmatch(r"[Ġ▁]([A-Za-z]{3,})", each or "") for each in tokens)
        return sorted({each[1].capitalize() for each in found if each}) or ["A"]

    def _written(
        self, feed: Feed, prompts: Sequence[list[int]], most: int, length: int, ends: list[int]
    ) -> list[list[int]]:
        """Up to `most` more tokens for each, within a `length` in all."""
        key = checksum(json.dumps([self.weights, self.seed, prompts, most, length, ends]).encode())
        path, workers = feed.cache / "written" / f"{key[:32]}.npz", self.workers

        def cached() -> Any:
            with suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile), np.load(path) as file:
                return file["tokens"]

        if (rows := workers.on_first(cached)) is None:
            rows, buffer = self._sampled(prompts, most, length, ends), io.BytesIO()
            return_freed_memory()
            np.savez_compressed(buffer, tokens=rows)
            with suppress(RunError):  # Without the cache, they are written again.
                if workers.is_first:
                    write_atomically(path, buffer.getvalue())
        return [(row[row > 0] - 1).tolist() for row in rows]

    def _sampled(self, prompts: Sequence[list[int]], most: int, length: int, ends: list[int]) -> np.ndarray:
        """Each token plus 1, and then zeros."""
        workers, rows = self.workers, np.zeros((len(prompts), most), np.int64)
        order = sorted(range(len(prompts)), key=lambda each: len(prompts[each]))
        parts = [order[start : start + _AT_ONCE] for start in range(0, len(order), _AT_ONCE)]
        is_faster = workers.device.type == "cuda" or (
            cpu_has_bf16() and notes_of(self.model).stored_type == torch.bfloat16
        )
        model = in_stored_type(self.model) if is_faster else self.model
        own = list(enumerate(parts))[workers.rank :: workers.count]
        with (
            globals_restored(),
            FastLinear(),
            FloatAttention(),
            progress("The starting model writes", len(own), "batch") as bar,
        ):
            for number, part in own:
                seed_globals(self.seed, Draw.WRITING, len(prompts), number)
                given = [prompts[each] for each in part]
                room = min(most, length - max(map(len, given)))
                for each, text in zip(part, written(model, given, room, ends, samples=True), strict=True):
                    rows[each, : len(text)] = np.array(text) + 1
                bar.update()
        return workers.total(rows)
