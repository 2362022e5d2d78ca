"""Cells that hold lists: labels, a text's words, or a query's passages."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

TRUTH = dict.fromkeys(["true", "yes", "y", "x", "1", "1.0"], 1) | dict.fromkeys(
    ["false", "no", "n", "0", "0.0"], 0
)
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")


class Listed(str):
    """A cell that its file stores as a list, in JSON."""

    __slots__ = ()

    @classmethod
    def of(cls, items: list[Any]) -> "Listed":
        return cls(json.dumps(items, default=str))


class Words(str):
    """A text that was given word by word."""

    words: list[str]

    @classmethod
    def of(cls, words: list[Any]) -> "Words":
        text = cls(" ".join(plain := [str(word) for word in words]))
        text.words = plain
        return text


def words_of(text: str) -> list[str]:
    return text.words if isinstance(text, Words) else text.split()


def items_in(cell: str) -> list[Any] | None:
    """Read a list as JSON, Python or NumPy writes it. None if the cell holds none."""
    if cell[:1] + cell[-1:] not in ("[]", "()", "{}") or cell == "[…]":
        return None
    with suppress(ValueError, RecursionError):
        return list(found) if isinstance(found := json.loads(cell), list) else None
    if strings := _STRING.findall(cell):
        with suppress(ValueError, SyntaxError):
            return [*map(ast.literal_eval, strings)]
        return None
    inner = cell[1:-1].strip()
    with suppress(ValueError):
        return [float(each) for each in re.split(r"[,;\s]+", inner) if each]
    return [each for each in map(str.strip, re.split("[,;|]", inner)) if each]
