"""What each option loses, in the estimator's measure of information about the label."""

from collections.abc import Callable, Sequence

import numpy as np

from .options import Menu, Option, Place

# Gives the rows of `Trials` for the second options, on the model as the first ones leave it.
Measure = Callable[[Sequence[Option], Sequence[Option]], np.ndarray]

_OWN_WEIGHT = 0.5  # Of a trial's own information loss, beside what its distortion predicts.
_OWN_LIMIT = 3.0  # The most that it counts for, in times that prediction.
_SHORTLIST = 6


def trial_options(menu: Menu) -> list[Option]:
    """One level of each place is tried, if the others' errors can be worked out from it; else all are."""
    options = []
    for place, levels in menu.places.items():
        scalable = menu.moves[place.move].errors(place.name) is not None
        options += [Option(place, level) for level in ([levels[len(levels) // 2]] if scalable else levels)]
    return options


def price(menu: Menu, measure: Measure, choose: Callable[[np.ndarray], list[int]]) -> np.ndarray:
    """Return the losses as `[rounds, options]`. `choose` gives the cut for such losses, cheapest first.

    Every place is tried on the model as it is. Where a cut takes several options that interact, each is then
    priced again with the cheaper ones taken. One more changes the others' losses little, so only those
    that look best are tried again, until the best of all has a fresh price.
    """
    tried = trial_options(menu)
    results = measure([], tried)
    lost, distorted = results.sum(0)
    rates = np.where(lost > 0, lost / distorted.clip(min=1e-9), 1.0)
    losses = np.zeros((results.shape[2] - 1, len(menu.options)))

    def note(options: Sequence[Option], results: np.ndarray) -> None:
        for (place, level), result in zip(options, results, strict=True):
            rounds = _jackknifed(_blended(result, rates)) * menu.moves[place.move].lasting_loss
            errors = _errors(menu, place) or {level: 1.0}
            for each, error in errors.items():
                losses[:, menu.options.index(Option(place, each))] = rounds * error / errors[level]

    note(tried, results)
    interacting = [row for row, each in enumerate(menu.options) if menu.moves[each.place.move].interacts]
    taken, stale, chosen = list[int](), list[int](), choose(losses)
    while pending := [row for row in chosen if row in interacting and row not in taken]:
        if pending[0] not in stale:
            taken.append(pending[0])
            stale = [row for row in interacting if row not in taken]
            continue
        stale.sort(
            key=lambda row: (
                row != pending[0],
                losses[:, row].mean() / max(menu.saving(menu.options[row]), 1e-12),
            )
        )
        shortlist, stale = [menu.options[row] for row in stale[:_SHORTLIST]], stale[_SHORTLIST:]
        note(shortlist, measure([menu.options[row] for row in taken], shortlist))
        chosen = choose(losses)
    return losses


def _blended(result: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """One trial's information loss is noisy, and misses what the model knows beyond the sample.

    So it is blended with the trial's distortion, at the rate at which that costs information in all trials.
    """
    expected = rates * result[1].clip(min=1e-9)
    return _OWN_WEIGHT * result[0].clip(0, _OWN_LIMIT * expected) + (1 - _OWN_WEIGHT) * expected


def _jackknifed(values: np.ndarray) -> np.ndarray:
    """From a value on all samples, and then less each round, to Tukey's pseudo-value for each round.

    They are centred on the first, since an estimator is far steadier on all samples than on one round's few.
    """
    whole, without = values[0], values[1:]
    return whole + (len(without) - 1) * (without.mean() - without)


def channel_scores(menu: Menu, losses: np.ndarray) -> dict[str, np.ndarray]:
    """For each place that is made of parts, the loss once a part and all that score less are gone."""
    scores, means = {}, dict(zip(menu.options, losses.T, strict=True))
    for place, levels in menu.places.items():
        if (parts := menu.moves[place.move].parts(place.name)) is not None:
            scores[place.name] = (
                parts * means[Option(place, levels[-1])].mean() / _errors(menu, place)[levels[-1]]
            )
    return scores


def _errors(menu: Menu, place: Place) -> dict[int, float]:
    """Of the levels on the menu; empty if the move cannot work them out."""
    move = menu.moves[place.move]
    if (errors := move.errors(place.name)) is None:
        return {}
    # Dead channels have no error at all, and would leave nothing to scale by.
    by_level = dict(
        zip(move.levels(place.name), (errors + 1e-6 * errors.max() + 1e-30).tolist(), strict=True)
    )
    return {level: by_level[level] for level in menu.places[place]}
