"""The set of options that loses least, among those that bring a model's cost down to a budget."""

from collections.abc import Mapping

import numpy as np

OVERSHOOT = 2  # A set that cuts more than is needed must lose this many times less.
_RECONSIDERED = 6
_NONE = -1


def choose_cut(losses: np.ndarray, costs: Mapping[str, np.ndarray]) -> list[int]:
    """Choose the options that lose least for the cost that has to go. A stage makes its cut with this.

    Args:
        losses: A stage's `losses.npy`, as `[rounds, options]`. Their means count.
        costs: Its `costs.npz`. That has a `count` of options to take, or else a `budget`: the most and the
            least of the model's cost that should be left, as shares.

    Returns:
        The positions of the chosen options in `prices.json`, with the least loss per cost saved first.
    """
    means, saved = losses.mean(0), (1 - costs["factors"]) @ costs["operations"]
    order = np.argsort(means / saved.clip(min=1e-12), kind="stable").tolist()
    if "count" in costs:
        return order[: int(costs["count"])]
    chosen = _Knapsack(means, costs).cheapest(*costs["budget"])
    return [row for row in order if row in chosen]


class _Knapsack:
    """Losses add up and costs multiply, so the search is greedy, and then reconsiders its dearest choices.

    A state holds the row of each place's option, or `_NONE`, which is the row that changes nothing.
    """

    def __init__(self, losses: np.ndarray, costs: Mapping[str, np.ndarray]) -> None:
        self.place_of, self.clashes = costs["places"], costs["clashes"]
        # Operations that every option changes alike count as one.
        factors = np.concatenate([costs["factors"], np.ones((1, len(costs["operations"])))])
        factors, merged = np.unique(factors, axis=1, return_inverse=True)
        self.factors = np.ascontiguousarray(factors)
        self.costs = np.bincount(merged.ravel(), costs["operations"])
        self.losses = np.append(losses, 0.0)
        self.start = np.full(len(self.clashes), _NONE)
        changed = np.zeros((len(self.start), len(self.costs)), dtype=np.float32)
        np.maximum.at(changed, self.place_of, self.factors[:-1] != 1)
        # By option and place: whether the option removes all that the place would change.
        self.voids = (self.factors[:-1] != 0).astype(np.float32) @ changed.T == 0
        self.voids[np.arange(len(self.place_of)), self.place_of] = False

    def cheapest(self, budget: float, floor: float) -> set[int]:
        """`budget` is the share of the cost that may be left; out of reach, it gives the deepest cut.

        Sets that leave at least `floor` are preferred, unless they lose far more.
        """
        banned = np.zeros(len(self.place_of), dtype=bool)
        best = self._filled(budget, floor, banned, self.start)
        dearest = sorted(best[best != _NONE], key=lambda row: -self.losses[row])
        for row in dearest[:_RECONSIDERED]:
            deeper = (self.place_of == self.place_of[row]) & (np.arange(len(banned)) >= row)
            for ban in (deeper, self.place_of == self.place_of[row]):
                other = self._filled(budget, floor, banned | ban, self.start)
                if self._merit(other, budget, floor) < self._merit(best, budget, floor):
                    best, banned = other, banned | ban
        for row in self._passed_over(best):
            other = self._filled(budget, floor, np.zeros_like(banned), self._with(self.start, row))
            best = min(best, other, key=lambda each: self._merit(each, budget, floor))
        return set(best[best != _NONE].tolist())

    def _passed_over(self, state: np.ndarray) -> np.ndarray:
        """The largest options that are not taken, though each alone loses less than all that are."""
        rows = np.setdiff1d(np.flatnonzero(self.losses[:-1] < self.losses[state].sum()), state)
        return rows[np.argsort(self.factors[rows] @ self.costs, kind="stable")][:_RECONSIDERED]

    def _merit(self, state: np.ndarray, budget: float, floor: float) -> tuple[float, float]:
        left = 1 - self.costs @ (1 - self.factors[state].prod(0))
        return max(0.0, left - budget), self.losses[state].sum() * (OVERSHOOT if left < floor else 1)

    def _filled(self, budget: float, floor: float, banned: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Takes the best loss for its saving each time, and notes each chance to finish in one step."""
        finished = []
        while len(self.place_of) and self._merit(state, budget, floor)[0]:
            left, saved, lost = self._neighbours(state)
            useful = self._allowed(state) & ~banned & (saved > 1e-9)
            if (finishing := useful & (floor <= left) & (left <= budget)).any():
                finished.append(self._with(state, np.where(finishing, lost, np.inf).argmin()))
            if not useful.any():
                break
            state = self._with(state, np.where(useful, lost / np.where(useful, saved, 1), np.inf).argmin())
        finished.sort(key=lambda each: self.losses[each].sum())
        trimmed = [self._trimmed(each, budget, banned) for each in (state, *finished[:2])]
        return min(trimmed, key=lambda each: self._merit(each, budget, floor))

    def _trimmed(self, state: np.ndarray, budget: float, banned: np.ndarray) -> np.ndarray:
        """Gives back what the budget does not need."""
        while (taken := state != _NONE).any():
            left, _, lost = self._neighbours(state)
            gains = np.where(taken[self.place_of] & ~banned & (left <= budget), -lost, 0)
            without = 1 - (1 - self._others(state)) @ self.costs
            dropped = np.where(without <= budget, self.losses[state], 0)
            if max(gains.max(), dropped.max()) <= 0:
                break
            if dropped.max() >= gains.max():
                state = np.where(np.arange(len(state)) == dropped.argmax(), _NONE, state)
            else:
                state = self._with(state, gains.argmax())
        return state

    def _others(self, state: np.ndarray) -> np.ndarray:
        """For each place, the product of all other places' factors."""
        taken = state != _NONE
        rows = self.factors[[_NONE, *state[taken], _NONE]]
        before, after = rows.cumprod(0), rows[:1:-1].cumprod(0)[::-1]
        others = np.tile(before[-1], (len(state), 1))
        others[taken] = before[:-2] * after
        return others

    def _neighbours(self, state: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each option in place of its own place's: the cost left, the cost saved, and the loss added."""
        others = self._others(state) * self.costs
        left = np.einsum("ij,ij->i", others[self.place_of], self.factors[:-1])
        saved = others[0] @ self.factors[state[0]] - left
        lost = self.losses[:-1] - self.losses[state[self.place_of]] - self.voids @ self.losses[state]
        return left + 1 - self.costs.sum(), saved, lost

    def _allowed(self, state: np.ndarray) -> np.ndarray:
        return ~self.clashes[state != _NONE].any(0)[self.place_of]

    def _with(self, state: np.ndarray, row: np.intp) -> np.ndarray:
        state = np.where(self.voids[row], _NONE, state)
        state[self.place_of[row]] = row
        return state
