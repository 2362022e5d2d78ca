"""Tables of queries and their passages."""

from dataclasses import replace
from typing import Any

from .lists import Listed, items_in
from .table import Table

QUERY_TITLES = ("query", "question", "anchor")
PASSAGE_TITLES = ("passage", "document", "doc", "context", "answer", "text")
RELEVANCE_TITLES = ("relevance", "relevant", "rel", "grade", "judgement", "judgment", "is selected")
# With the relevance of the passages under each.
LIST_TITLES: dict[str, Any] = dict.fromkeys(["passages", "documents", "docs", "candidates"], "")
LIST_TITLES |= dict.fromkeys(["positive", "positives", "pos", "positive passages"], 1)
LIST_TITLES |= dict.fromkeys(["negative", "negatives", "neg", "negative passages", "hard negatives"], 0)
LIST_TITLES |= {f"negative {number}": 0 for number in range(1, 51)}


def in_pairs(table: Table) -> Table:
    """Give a row to each passage, where a row lists those of a query. Other tables stay as they are."""
    kinds = {column: LIST_TITLES[title] for title in LIST_TITLES for column in table.titled(title)}
    has_texts = any(" " in cell or isinstance(cell, Listed) for n in kinds for cell in table.columns[n])
    if len(queries := table.titled(*QUERY_TITLES)) != 1 or not has_texts:
        return table
    judged = table.titled(*RELEVANCE_TITLES, "labels", "label")[:1] or table.titled("scores")
    splits = table.titled("split")
    rows = []
    for row, query in enumerate(table.columns[queries[0]]):
        for column, kind in kinds.items():
            cell = table.columns[column][row]
            passages = [*filter(None, [cell])] if (listed := items_in(cell)) is None else listed
            given = items_in(table.columns[judged[0]][row]) if judged and kind == "" else None
            grades = [kind] * len(passages) if given is None else given
            if len(grades) != len(passages):
                raise table.fault(
                    row, f"{len(passages)} passages have {len(grades)} judgements. Give one each."
                )
            rest = [table.columns[n][row] for n in splits]
            rows += [
                (row, query, str(text), str(grade), *rest)
                for text, grade in zip(passages, grades, strict=True)
            ]
    if not rows:
        raise table.unclear("no query has a passage.")
    origins, *columns = map(list, zip(*rows, strict=True))
    is_score = bool(judged) and judged == table.titled("scores")
    header = ["query", "passage", "score" if is_score else "relevance", *["split"] * len(splits)]
    return replace(table, header=header, lines=[table.lines[row] for row in origins], columns=columns)


def repeats_queries(table: Table, inputs: list[int]) -> bool:
    """Whether the pairs are titled as queries with passages, and a query has several."""
    if len(inputs) != 2 or inputs[0] not in table.titled(*QUERY_TITLES):
        return False
    return 2 * len({*table.columns[inputs[0]]}) <= len(table.lines)
