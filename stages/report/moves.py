"""What a stage's moves took, and the prices that chose them, as words and as the rows of tables."""

from collections import defaultdict
from typing import Any

import numpy as np

from infoprune.saved.files import RunFiles
from infoprune.saved.records import MARGINS, Cut, Price, Result

from ..console import counted, figure

PRICE_COLUMNS = ("move", "place", "leaves", "saves", "loses", "per 1% saved", "")
CHANNEL_COLUMNS = ("channels of", "parts", "lowest score", "median", "highest")


def plan_in_words(plan: list[Cut], units: int) -> str:
    changes: dict[str, dict[str, Any]] = defaultdict(dict)
    for cut in plan:
        changes[cut.move] |= cut.changes
    words = {
        "depth": f"{len(changes['depth'])} of {units} units removed",
        "width": f"{counted(len(changes['width']), 'layer')} narrowed",
        "rank": f"{counted(len(changes['rank']), 'layer')} factored",
        "size": _size_in_words(plan),
    }
    return ", ".join(words.get(move, move) for move in words | changes if changes[move]) or "no cut"


def _size_in_words(plan: list[Cut]) -> str:
    steps = [each for cut in plan if cut.move == "size" for each in cut.changes.items()]
    ways = dict.fromkeys("trimmed" if name == MARGINS else "shrunk" for name, _ in steps)
    return "".join(f"images {' and '.join(ways)} to {height}×{width}" for _, (height, width) in steps[-1:])


def quantisation_in_words(result: Result, start: Result) -> str | None:
    if shift := result.shift:
        return (
            f"Weights are zero or powers of two in {counted(len(shift.layers), 'layer')}: {shift.bits} bits "
            f"each, and {shift.mean_bits:.1f} over all parameters. That brings no speed on an ordinary CPU."
        )
    if not (int8 := result.int8):
        return None
    first, cut, final = start.val_top1, int8.float_val_top1, result.val_top1
    if start.test_top1 is not None and int8.float_test_top1 is not None and result.test_top1 is not None:
        first, cut, final = start.test_top1, int8.float_test_top1, result.test_top1
    left = f" Left in float: {', '.join(int8.in_float)}." if int8.in_float else ""
    gain = result.speedup / int8.float_speedup
    own = f"{gain:.2f}× and {final - cut:+.2f} points, in {counted(int8.layers, 'layer')}"
    if result.macs == start.macs:
        return f"int8 gives {own}.{left}"
    return (
        f"The cut gives {int8.float_speedup:.2f}× and {cut - first:+.2f} points; int8 a further {own}.{left}"
    )


def priced_stages(folder: RunFiles) -> list[int]:
    return [stage for stage in range(1, len(folder.results()) + 1) if folder.has(stage, "prices.json")]


def price_cells(prices: list[Price]) -> list[tuple[object, ...]]:
    """A row for each place: the level that was chosen, or else its best bargain. The cheapest come first."""
    shown: dict[tuple[str, str], Price] = {}
    for each in sorted(prices, key=lambda each: (not each.chosen, each.loss / each.share)):
        shown.setdefault((each.move, each.name), each)
    return [
        (
            each.move,
            each.name,
            f"{each.level} of {each.full_level}" if each.level else "nothing",
            f"{each.share:.1%}",
            figure(each.loss, "#.3g"),
            figure(each.loss / each.share / 100, "#.3g"),
            "chosen" if each.chosen else "",
        )
        for each in shown.values()
    ]


def channel_cells(scores: dict[str, np.ndarray]) -> list[tuple[object, ...]]:
    return [
        (name, len(each), *(figure(value, "#.3g") for value in np.quantile(each, (0, 0.5, 1))))
        for name, each in scores.items()
    ]
