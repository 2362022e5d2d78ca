"""Which columns of a table hold the text, or the two texts of a pair."""

import statistics

from ..columns import LABEL_TITLES
from ..tables import Table

_PAIR_TITLES = (
    *((f"{word} 1", f"{word} 2") for word in ("sentence", "text", "question")),
    *((f"{word} a", f"{word} b") for word in ("sentence", "text")),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("query", "passage"),
)
_TEXT_TITLES = ("text", "sentence", "content", "review", "utterance", "query", "question", "message", "tweet")


def titles_with(*given: str | None) -> set[str]:
    """Those that mark a header: the usual ones, and those that the user's flags name."""
    named = {name for each in given if each for name in (each, *each.split(",")) if not name.isdecimal()}
    return {*named, *_TEXT_TITLES, *(each for titles in (*_PAIR_TITLES, *LABEL_TITLES) for each in titles)}


def text_columns(table: Table, given: str | None) -> list[int]:
    if given:
        names = [given] if table.titled(given) else [each.strip() for each in given.split(",")]
        if len(names) > 2:
            raise table.unclear("--input-column takes one column, or two with a comma between them.")
        return [table.chosen(name, "--input-column") for name in names]
    for pair in _PAIR_TITLES:
        if all(len(table.titled(title)) == 1 for title in pair):
            return [table.titled(title)[0] for title in pair]
    found = table.titled(*_TEXT_TITLES)
    found = found or [index for index, cells in enumerate(table.columns) if _is_prose(cells)]
    if len(found) == 1 or len(table.columns) == 1:
        return found or [0]
    raise table.unclear(
        "it is not clear which column is the text. Name it with --input-column, or a pair as FIRST,SECOND."
    )


def _is_prose(cells: list[str]) -> bool:
    """Mostly unlike one another, and of several words, or in a script that has no spaces."""
    is_wordy = statistics.fmean(" " in cell or not cell.isascii() for cell in cells) > 0.5
    return is_wordy and 2 * len(set(cells)) > len(cells)
