"""CoNLL files: a word and its tags on each line, and an empty line after each sentence."""

import re
from collections import Counter
from itertools import groupby
from pathlib import Path

from infoprune.errors import InputError

from ..names import CONLL_SUFFIXES
from .decoding import Row
from .lists import Listed

_TAGGED_WORD = re.compile(r"\S+(\s+\S+){0,4}\s+(O|[BIELSU]-\S+)")


def is_conll(path: Path, text: str) -> bool:
    """Under another name, such a file shows by its empty lines and its IOB tags."""
    lines = [line.strip() for line in text[: 2**16].strip().split("\n")]
    tagged = [line for line in lines if _TAGGED_WORD.fullmatch(line)]
    looks_so = "" in lines and len(tagged) > 0.7 * len([*filter(None, lines)])
    return path.suffix.lower() in CONLL_SUFFIXES or (looks_so and path.suffix.lower() in (".txt", ".tsv"))


def conll_rows(path: Path, text: str) -> list[Row]:
    """Give a header, and then a row of lists for each sentence. The last column has the tags."""
    lines = text.split("\n")
    separator = r" *\t *" if 2 * text.count("\t") > len(lines) else r"[ \t]+"
    rows = [Row(n, re.split(separator, line.strip(" \t"))) for n, line in enumerate(lines, 1)]
    rows = [row for row in rows if not row.cells[0].startswith("-DOCSTART-")]
    words = [cells for _, cells in rows if "".join(cells).strip() and not cells[0].startswith("#")]
    width, tags = Counter(map(len, words or [[]])).most_common(1)[0][0], {cells[-1] for cells in words}

    def is_comment(cells: list[str]) -> bool:
        """A hashtag is a word."""
        is_word = len(cells) == width and (cells[-1] in tags or _TAGGED_WORD.fullmatch(" ".join(cells)))
        return bool(re.match(r"#(\s|$)", " ".join(cells))) and not is_word

    sentences = []
    for is_text, part in groupby(rows, lambda row: bool("".join(row.cells).strip())):
        own = [row for row in part if is_text and not is_comment(row.cells)]
        for line, cells in (row for row in own if len(row.cells) != width):
            raise InputError(
                f"{path}, line {line}: {len(cells)} columns where others have {width}. Give each word and "
                "its tag a line, and leave a line empty after each sentence."
            )
        if own:
            columns = zip(*(cells for _, cells in own), strict=True)
            sentences.append(Row(own[0].line, [Listed.of(list(each)) for each in columns]))
    is_numbered = width > 2 and all(cells[0].isdecimal() for cells in words)
    header = [*[""] * (width - 1), "tags"]
    header[is_numbered] = "tokens"
    return [Row(0, header), *sentences]
