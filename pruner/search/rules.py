"""Rules that pick units from their scores. Each returns the positions of exactly `count` of them."""

from collections.abc import Callable

import numpy as np

Rule = Callable[[np.ndarray, int, np.random.Generator], list[int]]


def lowest_scores(scores: np.ndarray, count: int, _rng: np.random.Generator) -> list[int]:
    return np.argsort(scores, kind="stable")[:count].tolist()


def at_random(scores: np.ndarray, count: int, rng: np.random.Generator) -> list[int]:
    return rng.permutation(len(scores))[:count].tolist()


def all_but_one_per_cluster(scores: np.ndarray, count: int, _rng: np.random.Generator) -> list[int]:
    """Cluster the scores, and keep the unit nearest the input in each cluster."""
    kept = {int(cluster.min()) for cluster in optimal_clusters(scores, len(scores) - count)}
    return [position for position in range(len(scores)) if position not in kept]


RULES: dict[str, Rule] = {"ckmeans": all_but_one_per_cluster, "rank": lowest_scores, "random": at_random}


def optimal_clusters(values: np.ndarray, count: int) -> list[np.ndarray]:
    """Exact 1-D k-means by dynamic programming: the positions in each of `count` clusters.

    No cluster is empty, even where values tie.
    """
    order = np.argsort(values, kind="stable")
    ranked = values[order] - values.mean()
    sums, squares = (np.concatenate([[0], np.cumsum(ranked**power)]) for power in (1, 2))
    starts, ends = np.indices((len(sums), len(sums)))
    spread = squares[ends] - squares[starts] - (sums[ends] - sums[starts]) ** 2 / np.maximum(ends - starts, 1)
    spread[ends <= starts] = np.inf

    least = np.concatenate([[0], np.full(len(values), np.inf)])
    best_starts = []
    for _ in range(count):
        totals = least[:, None] + spread
        least = totals.min(0)
        best_starts.append(totals.argmin(0))
    clusters, end = [], len(values)
    for start_for in reversed(best_starts):
        clusters.append(order[start_for[end] : end])
        end = start_for[end]
    return clusters[::-1]
