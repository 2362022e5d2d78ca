"""Which columns of a table hold the text, or the two texts of a pair."""

import statistics

from ...console import warn
from ..columns import LABEL_TITLES
from ..tables import Table
from .tables import NESTED

_PAIR_TITLES = (
    *((f"{word} 1", f"{word} 2") for word in ("sentence", "text", "question")),
    *((f"{word} a", f"{word} b") for word in ("sentence", "text")),
    ("text", "text pair"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("query", "passage"),
)
_TEXT_TITLES = ("text", "sentence", "content", "review", "utterance", "query", "question", "message", "tweet")
_OTHER_TITLES = ("id", "description", "body", "comment", "document", "intent", "sentiment")


def titles_with(*given: str | None) -> set[str]:
    """Those that mark a header: the usual ones, and those that the user's flags name."""
    named = {name for each in given if each for name in (each, *each.split(",")) if not name.isdecimal()}
    return {
        *named,
        *_TEXT_TITLES,
        *_OTHER_TITLES,
        *(each for titles in (*_PAIR_TITLES, *LABEL_TITLES) for each in titles),
    }


def text_columns(table: Table, given: str | None) -> list[int]:
    found = _columns(table, given)
    for cells in (table.columns[index] for index in found if NESTED in table.columns[index]):
        raise table.fault(cells.index(NESTED), "the text is a list or an object. Give it as one string.")
    unused = [index for index, cells in enumerate(table.columns) if index not in found and _is_prose(cells)]
    if unused and not given and len(found) == 1:
        cure = f"For pairs, give --input-column {found[0] + 1},{unused[0] + 1}"
        warn(f"{table.path}: column {unused[0] + 1} holds texts too, and is not used. {cure}")
    return found


def _columns(table: Table, given: str | None) -> list[int]:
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
