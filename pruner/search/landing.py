"""From a cost table's estimates to a budget whose cut is confirmed on the whole model."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .knapsack import OVERSHOOT, choose_cut
from .options import Menu

_TRIES = 6
_SNUG = 0.96  # A cut should use this much of its budget: the table knows speed better than prices know loss.
_PUSH = 0.85  # After those tries, each budget is this much lower, until a cut meets the aim.


class Window(NamedTuple):
    """Factors by which a cut divides the starting model's cost."""

    least: float
    aim: float
    most: float


def with_budget(menu: Menu, budget: float) -> dict[str, np.ndarray]:
    """The costs for `choose_cut`. Options that are all or nothing are too coarse to fit a budget snugly."""
    is_fine = len(menu.options) > len(menu.places)
    return menu.arrays | {"budget": np.array([budget, budget * _SNUG * is_fine])}


def land(
    menu: Menu, losses: np.ndarray, measure: Callable[[list[int]], float], now: float, window: Window
) -> float:
    """Find the budget whose cut has a measured gain in the window; else the least above it; else the most.

    `measure` gives the factor by which a cut divides the starting model's cost. The menu's model is at `now`.
    """
    gains, budgets = dict[tuple[int, ...], float](), dict[tuple[int, ...], float]()
    budget, enough, too_little = now / window.aim, 0.0, 1.0
    while True:
        cut = tuple(choose_cut(losses, with_budget(menu, budget)))
        is_new, left = cut not in gains, menu.share_left(cut)
        gain = gains[cut] = measure(list(cut)) if is_new else gains[cut]
        budgets.setdefault(cut, budget)
        lost = {each: losses.mean(0)[list(each)].sum() for each in gains if gains[each] >= window.least}
        met = [each for each in lost if lost[each] <= OVERSHOOT * min(lost.values())]
        if window.least <= gain <= window.most or (met and (not is_new or len(gains) >= _TRIES)):
            return budgets[min(met, key=gains.__getitem__)]
        if gain >= window.least:
            enough = max(enough, budget)
        elif left > budget:
            return budgets[min(met, key=gains.__getitem__) if met else max(gains, key=gains.__getitem__)]
        else:
            too_little = min(too_little, left)
        # How the measured gain has grown with the table's, which may promise too much or too little.
        slope = min(2, max(0.5, math.log(gain / now) / -math.log(left))) if 0 < left < 0.99 else 1
        budget = left * min((gain / window.aim) ** (1 / slope), _PUSH if len(gains) >= _TRIES else math.inf)
        if not enough < budget < too_little:
            budget = (enough + too_little) / 2
