"""For metrics that are no mean over samples: values whose mean is the metric, and whose spread its error."""

import numpy as np


def of_ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """Linearise the ratio of two means over the first axis (the delta method)."""
    ratio = above.mean(0) / below.mean(0)
    return ratio + (above - ratio * below) / below.mean(0)


def of_average_precision(scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Take the jackknife's, in closed form. Leaving a sample out changes only the precisions below it."""
    from sklearn.metrics import average_precision_score

    value = average_precision_score(is_positive, scores)
    _, level, sizes = np.unique(-scores, return_inverse=True, return_counts=True)
    positives, own = np.bincount(level, is_positive), is_positive.astype(float)
    hits, taken = positives.cumsum(), sizes.cumsum()
    terms, others = positives * hits / taken, np.maximum(taken - 1, 1)

    def from_here_down(values: np.ndarray) -> np.ndarray:
        return values[::-1].cumsum()[::-1][level]

    rest = (terms.cumsum() - terms)[level] + from_here_down(positives * hits / others)
    rest -= own * (from_here_down(positives / others) + ((hits - 1) / others)[level])
    left = own.sum() - own
    without = np.where(left > 0, rest / np.maximum(left, 1), value)
    return value + (len(scores) - 1) * (without.mean() - without)
