"""The splits of a language model's data, as passages."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from infoprune.errors import InputError
from infoprune.runs.records import Generation, Signature

from ..console import warn
from ..data.config import DataConfig
from ..data.feed import Feed
from ..data.splits import Data, Split
from ..setup.samples import Prepared, prepared
from ..workers.seeds import Draw, generator
from .documents import Chat, Document
from .passages import Passage, Passages, from_chat, packed, windows

WINDOW, LONGEST_CHAT = 256, 1024  # In tokens.
LONGEST_ANSWER = 96  # Of those that the model writes.
HELD_OUT_TOKENS = {"val": 8192, "test": 16384}  # That count. Every stage is measured on them.
_FEWEST_WINDOWS, _SHORTEST_WINDOW = 16, 16
_SHORT_ANSWER = 16  # Longer ones hardly ever match exactly.
_TIMED_PROMPT, _LONGEST_TIMED_PROMPT, _TIMED_ANSWER = 64, 512, 16


def as_passages(documents: Sequence[Document], tokenizer: Any, length: int, name: str) -> list[Passage]:
    if isinstance(documents[0], str):
        return windows(packed([str(each) for each in documents], tokenizer), tokenizer, length)
    whole = [from_chat(each, tokenizer) for each in documents if isinstance(each, Chat)]
    passages = [each.cut(length) for each in whole if each.counted[:length].any() or len(each.ids) < length]
    if not passages:
        raise InputError(f"Every {name} prompt is longer than {length} tokens. Raise --max-length.")
    if longer := sum(len(each.ids) > length for each in whole):
        lost = len(whole) - len(passages)
        left_out = f", and {lost:,} are left out for their prompts alone" * bool(lost)
        warn(f"{longer:,} of the {len(whole):,} {name} texts are cut off at {length} tokens{left_out}.")
    return passages


def prepared_passages(
    config: DataConfig,
    documents: dict[str, list[Document]],
    tokenizer: Any,
    taken: Signature,
    is_length_given: bool,
    seed: int,
    device: torch.device,
) -> Prepared:
    """The feeds' signature says how long a passage is, and what kind of request is timed."""
    if "train" not in documents:
        raise InputError(f"{config.data} has no training texts beside its other splits.")
    first, length, copies = documents["train"][0], taken.max_length or LONGEST_CHAT, dict[str, int]()
    if isinstance(first, str):
        documents, copies = (documents, {}) if config.keep_copies else _without_copies(documents)
        ids = {name: packed([*map(str, each)], tokenizer) for name, each in documents.items()}
        if (tokens := len(ids["train"])) < _FEWEST_WINDOWS * _SHORTEST_WINDOW:
            raise InputError(f"{config.data} has only {tokens} tokens. Give at least a few pages of text.")
        length = min(length if is_length_given else min(length, WINDOW), tokens // _FEWEST_WINDOWS)
        lists = {name: windows(each, tokenizer, length) for name, each in ids.items()}
    else:
        length = length if is_length_given else min(length, LONGEST_CHAT)
        lists = {name: as_passages(each, tokenizer, length, name) for name, each in documents.items()}
    if len(lists["train"]) < 3:
        raise InputError(f"{config.data} has only {len(lists['train'])} prompts. Give at least a few dozen.")
    taken = replace(taken, max_length=length, generation=_generation(first, lists["train"], length))
    splits = {name: Split.whole(Passages(each), np.zeros(len(each))) for name, each in lists.items()}
    share = min(config.val_share, HELD_OUT_TOKENS["val"] / sum(map(_counted, lists["train"])))
    found = prepared(config.model_copy(update={"val_share": share}), Data([], splits), taken, seed, device)
    feeds = {name: at_most(feed, HELD_OUT_TOKENS.get(name), seed) for name, feed in found.feeds.items()}
    check_held_out(feeds)
    return Prepared(
        found.data, feeds, {n: copies.get(n, 0) + found.copies.get(n, 0) for n in copies | found.copies}
    )


def check_held_out(feeds: dict[str, Feed]) -> None:
    """One passage has no spread, so any loss on it would look certain."""
    for name in (name for name, feed in feeds.items() if len(feed) < 2):
        raise InputError(f"The {name} data makes a single passage. Give more text, or raise --val-share.")


def _without_copies(documents: dict[str, list[Document]]) -> tuple[dict[str, list[Document]], dict[str, int]]:
    """Windows of two copies of a text begin at other places, and would not be known as copies."""
    seen, kept, copies = set[Document](), {}, {}
    for name in (each for each in ("train", "val", "test") if each in documents):
        kept[name] = [each for each in dict.fromkeys(documents[name]) if each not in seen]
        copies[name] = sum(each in seen for each in documents[name])
        seen.update(kept[name])
    return {name: each for name, each in kept.items() if each}, {name: n for name, n in copies.items() if n}


def _generation(first: Document, passages: list[Passage], length: int) -> Generation:
    if isinstance(first, str):
        return Generation("texts", min(_TIMED_PROMPT, length // 2), min(_TIMED_ANSWER, length // 2))
    answers = np.array([each.counted.sum() for each in passages])
    prompt = min(_LONGEST_TIMED_PROMPT, round(np.mean([len(each.ids) for each in passages] - answers)))
    if first.is_answered and np.median(answers) <= _SHORT_ANSWER:
        return Generation("short answers", prompt, max(2, round(answers.mean())))
    # A request in the same proportion is quicker to time.
    prompt = max(2, round(prompt * _TIMED_ANSWER / (answers.mean() or LONGEST_ANSWER)))
    return Generation(
        "answers" if first.is_answered else "prompts", prompt, min(_TIMED_ANSWER, length - prompt)
    )


def _counted(passage: Passage) -> int:
    return int(passage.counted.sum()) or LONGEST_ANSWER


def passages_of(feed: Feed) -> list[Passage]:
    assert isinstance(feed.split.samples, Passages)
    return [feed.split.samples.passages[row] for row in feed.split.rows]


def at_most(feed: Feed, tokens: int | None, seed: int) -> Feed:
    """A seeded part, with about so many tokens that count."""
    order = generator(seed, Draw.SPLIT, 1).permutation(len(feed))
    totals = np.array([_counted(each) for each in passages_of(feed)])[order].cumsum()
    chosen = order[: max(2, totals.searchsorted(tokens or np.inf, "right"))]
    return replace(feed, split=feed.split.subset(np.sort(chosen)))


def with_passages(feed: Feed, passages: list[Passage], general: Sequence[Passage] = ()) -> Feed:
    samples = Passages(passages, general)
    reader = samples.open(feed.preprocessing, feed.cache, feed.device)  # type: ignore[arg-type]
    return replace(feed, split=Split.whole(samples, np.zeros(len(samples))), reader=reader)


def drawn(feed: Feed, tokens: int, rng: np.random.Generator, longest: int = 128) -> list[Passage]:
    """Different passages with about so many tokens. Plain text is cut short, so that more of it is seen."""
    assert isinstance(feed.split.samples, Passages)
    found: dict[int, Passage] = {}
    for row in rng.permutation(feed.split.rows):
        passage = feed.split.samples.passages[row]
        if id(passage) not in found:
            found[id(passage)] = passage.cut(longest) if passage.counted[1:].all() else passage
            if (tokens := tokens - len(found[id(passage)].ids)) <= 0:
                break
    return list(found.values())
