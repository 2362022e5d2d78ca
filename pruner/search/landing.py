"""From a cost table's estimates to a cut that is confirmed on the whole model."""

import math
from collections.abc import Callable

from .knapsack import Knapsack
from .options import Menu, Option

_TRIES = 6
_SNUG = 0.96  # A cut should use this much of its budget: the table knows speed better than prices know loss.
_PUSH = 0.85  # After those tries, each budget is this much lower, until a cut meets the aim.


def land(
    menu: Menu,
    knapsack: Knapsack,
    measure: Callable[[list[Option]], float],
    now: float,
    window: tuple[float, float],
) -> list[Option]:
    """A cut whose measured gain is in the window; else the least above it; else the deepest.

    `measure` gives the factor by which a cut divides the starting model's cost. The menu's model is at `now`.
    """
    (least, most), gains = window, dict[tuple[Option, ...], float]()
    middle = math.sqrt(least * most)
    budget, enough, too_little = now / middle, 0.0, 1.0
    while True:
        cut = tuple(knapsack.cheapest(budget, budget * _SNUG))
        is_new, left = cut not in gains, menu.share_left(cut)
        gain = gains[cut] = measure(list(cut)) if is_new else gains[cut]
        met = [each for each in gains if gains[each] >= least]
        if least <= gain <= most or (met and (not is_new or len(gains) >= _TRIES)):
            return list(min(met, key=gains.__getitem__))
        if gain >= least:
            enough = max(enough, budget)
        elif left > budget:
            return list(min(met, key=gains.__getitem__) if met else max(gains, key=gains.__getitem__))
        else:
            too_little = min(too_little, left)
        # How the measured gain has grown with the table's, which may promise too much or too little.
        slope = min(2, max(0.5, math.log(gain / now) / -math.log(left))) if 0 < left < 0.99 else 1
        budget = left * min((gain / middle) ** (1 / slope), _PUSH if len(gains) >= _TRIES else math.inf)
        if not enough < budget < too_little:
            budget = (enough + too_little) / 2
