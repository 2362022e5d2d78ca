"""Passages to rank a query's own against, for data that lists only the right ones."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from ..splits import Split
from .tokens import Texts

_RIVALS = 9
_POOL = 2000  # Queries that are searched together, so that the time grows only with their number.


def with_rivals(split: Split) -> Split:
    """Add the other queries' passages that TF-IDF finds. Random ones would be too easy to tell apart."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    assert isinstance(split.samples, Texts) and split.targets is not None
    pairs, targets = [split.samples.texts[row] for row in split.rows], split.targets
    firsts, grades = np.unique(targets["query"], return_index=True)[1], targets["relevance"]
    if not (len(firsts) == len(pairs) if np.isnan(grades[0]) else grades.min() == grades.max() > 0):
        return split
    own = defaultdict(set)
    for query, (_, passage) in zip(targets["query"], pairs, strict=True):
        own[query].add(passage)
    origins = []
    for rows in np.array_split(np.sort(firsts), 1 + len(firsts) // _POOL):
        pool = sorted(set().union(*(own[query] for query in targets["query"][rows])))
        words = TfidfVectorizer(token_pattern=r"\w+|\S|^$", sublinear_tf=True).fit(pool)
        nearness = words.transform([pairs[row][0] for row in rows]) @ words.transform(pool).T
        for row, near in zip(rows, nearness, strict=True):
            listed = own[targets["query"][row]]
            best = np.argsort(-near.toarray()[0], kind="stable")[: _RIVALS + len(listed)]
            rivals = [(pairs[row][0], pool[n]) for n in best if pool[n] not in listed][:_RIVALS]
            pairs += rivals
            origins += [row] * len(rivals)
    added = targets[origins]
    added["relevance"] *= 0  # What is unjudged stays so.
    return replace(Split.whole(Texts(pairs), np.zeros(len(pairs))), targets=np.concatenate([targets, added]))
