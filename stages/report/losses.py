"""The losses that chose a stage's cut, as the rows of tables."""

import numpy as np

from infoprune.runs.reader import RunFiles
from infoprune.runs.records import Price

from ..console import figure

PRICE_COLUMNS = ("move", "place", "leaves", "saves", "loses", "± error", "per 1% saved", "")
CHANNEL_COLUMNS = ("channels of", "parts", "lowest score", "median", "highest")


def priced_stages(folder: RunFiles) -> list[int]:
    return [stage for stage in range(1, len(folder.results()) + 1) if folder.has(stage, "prices.json")]


def price_cells(prices: list[Price]) -> list[tuple[object, ...]]:
    """A row for each place: the level that was chosen, or else its best bargain. The cheapest come first."""
    shown: dict[tuple[str, str], Price] = {}
    for each in sorted(prices, key=lambda each: (not each.chosen, _per_percent(each))):
        shown.setdefault((each.move, each.name), each)
    return [
        (
            each.move,
            each.name,
            f"{each.level} of {each.full_level}" if each.level else "nothing",
            f"{each.share:.1%}",
            figure(each.loss, "#.3g"),
            figure(each.standard_error, ".2g"),
            figure(_per_percent(each), "#.3g"),
            "chosen" if each.chosen else "",
        )
        for each in shown.values()
    ]


def _per_percent(price: Price) -> float:
    return price.loss / max(price.share, 1e-12) / 100


def channel_cells(scores: dict[str, np.ndarray]) -> list[tuple[object, ...]]:
    return [
        (name, len(each), *(figure(value, "#.3g") for value in np.quantile(each, (0, 0.5, 1))))
        for name, each in scores.items()
    ]
