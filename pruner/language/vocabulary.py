"""Fewer tokens. A word that loses its own is spelt from smaller ones, so every text still tokenises."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..moves.move import Effect
from .building import among, rebuilt
from .depth import CausalMove
from .notes import Notes, notes_of

TOKENS = "tokens"
_SHARES = (1 / 2, 1 / 4, 1 / 8)
_MULTIPLE = 32


def description(tokenizer: Any) -> dict[str, Any] | None:
    """What `tokenizer.json` holds, if the tokenizer merges pairs."""
    core = getattr(tokenizer, "backend_tokenizer", None)
    found = json.loads(core.to_str()) if core else None
    if not found or found["model"]["type"] != "BPE" or found["model"].get("continuing_subword_prefix"):
        return None
    merges = found["model"]["merges"]
    found["model"]["merges"] = [each.split(" ") if isinstance(each, str) else each for each in merges]
    return found


def by_need(tokenizer: Any, used: Iterable[int]) -> tuple[list[int], int]:
    """All tokens, each after those that it is merged from; and how many of the first must stay.

    Those are the special ones, the single characters or bytes, and the `used` ones. The rest come in the
    order of their merges, which is that of their frequency in the tokenizer's own training.
    """
    found = description(tokenizer) or {}
    numbers, sources = found["model"]["vocab"], defaultdict[int, list[int]](list)
    for left, right in found["model"]["merges"]:
        sources[numbers[left + right]] += numbers[left], numbers[right]
    order: dict[int, None] = {}

    def add(tokens: Iterable[int]) -> None:
        for token in tokens:
            if token not in order:
                add(sources.get(token, ()))
                order[token] = None

    add(each["id"] for each in found["added_tokens"])
    add(sorted(set(numbers.values()) - sources.keys()))
    add(used)
    needed = len(order)
    add(sources)
    return list(order), needed


class Vocabulary(CausalMove):
    """A level is the number of tokens. A plan lists them, by the starting model's numbers."""

    order: list[int] | None = None  # As `by_need` gives these two, for the run's texts.
    needed = 0

    def candidates(self) -> dict[str, str | None]:
        tokenizer = notes_of(self.model).tokenizer
        if tokenizer is not None and not description(tokenizer):
            return {TOKENS: "its tokenizer does not merge pairs"}
        return {TOKENS: None if self.levels(TOKENS) else "the texts need them all"}

    def levels(self, name: str) -> list[int]:
        whole, known = self.full_level(name), len(self.order or ()) or self.full_level(name)
        wanted = {max(self.needed, round(each * whole)) for each in _SHARES} | ({self.needed} - {0})
        levels = {-(-each // _MULTIPLE) * _MULTIPLE for each in wanted}
        return sorted((each for each in levels if each < whole and each <= known), reverse=True)

    def full_level(self, name: str) -> int:
        return self.layers[self.layout.head].outputs

    def effect(self, name: str, level: int) -> Effect:
        head, table = self.layout.head, self._table
        looking_up = (op for op in self.structure.graph.ops if f"{table}.weight" in op.parameters)
        shares = dict.fromkeys(looking_up, level / self.full_level(name))
        return {**shares, head: (replace(self.layers[head], outputs=level),)}

    def change(self, name: str, level: int) -> list[int]:
        return sorted((self.order or self._present)[:level])

    def rows(self, tokens: list[int]) -> list[int]:
        """Where this model has these tokens."""
        places = {token: row for row, token in enumerate(self._present)}
        return [places[each] for each in tokens]

    def apply(self, changes: Mapping[str, list[int]]) -> nn.Module:
        model: Any = self.model
        rows, state, head = self.rows(changes[TOKENS]), model.state_dict(), self.layout.head.module
        keys = (f"{self._table}.weight", f"{head}.weight", f"{head}.bias")
        weights = {key: state[key][rows] for key in keys if key in state}
        named = {
            key: among(rows, each) for key, each in vars(model.config).items() if key.endswith("_token_id")
        }
        return rebuilt(model, named | {"vocab_size": len(rows)}, weights, kept=torch.tensor(changes[TOKENS]))

    @property
    def _present(self) -> list[int]:
        kept = notes_of(self.model).kept
        return list(range(self.full_level(TOKENS))) if kept is None else kept.tolist()

    @property
    def _table(self) -> str:
        table = self.model.get_input_embeddings()  # type: ignore[operator]
        return next(path for path, each in self.model.named_modules() if each is table)


def tokenizer_of(model: nn.Module) -> Any:
    """The one that gives this model's own ids."""
    notes = notes_of(model)
    return notes.tokenizer if notes.kept is None else _smaller(notes)


@lru_cache(2)
def _smaller(notes: Notes) -> Any:
    from transformers import PreTrainedTokenizerFast

    found = description(notes.tokenizer)
    assert found and notes.kept is not None
    numbers, model = {old: new for new, old in enumerate(notes.kept.tolist())}, found["model"]
    model["vocab"] = kept = {token: numbers[old] for token, old in model["vocab"].items() if old in numbers}
    model["merges"] = [pair for pair in model["merges"] if all(n in kept for n in (*pair, "".join(pair)))]
    for each in found["added_tokens"]:
        each["id"] = numbers[each["id"]]
    ending = found["post_processor"] or {}
    for processor in ending.get("processors", [ending]):
        for special in processor.get("special_tokens", {}).values():
            special["ids"] = [numbers[each] for each in special["ids"]]
    whole = notes.tokenizer
    settings = ("chat_template", "model_max_length", "model_input_names", "clean_up_tokenization_spaces")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "tokenizer.json")).write_text(json.dumps(found), "utf-8")
        return PreTrainedTokenizerFast(
            tokenizer_file=str(path), **whole.special_tokens_map, **{n: getattr(whole, n) for n in settings}
        )
