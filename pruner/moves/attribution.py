"""What a plan's moves took: in words, and from each layer. Needs no torch."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

from ..errors import counted
from ..runs.reader import RunFiles
from ..runs.records import Cut, Preprocessing

_RESIZING = {"size": "shrunk", "margins": "trimmed"}


class LayerShares(NamedTuple):
    name: str
    macs: dict[str, float]  # Those that are "kept", and those that each move took.


def plan_in_words(plan: list[Cut], units: int) -> str:
    changes: dict[str, dict[str, Any]] = defaultdict(dict)
    for cut in plan:
        changes[cut.move] |= cut.changes
    known = {
        "depth": f"{len(changes['depth'])} of {units} units removed",
        "width": f"{counted(len(changes['width']), 'layer')} narrowed",
        "rank": f"{counted(len(changes['rank']), 'layer')} factored",
    }
    words = [
        known.get(move, f"{counted(len(places), 'place')} changed by {move}")
        for move, places in changes.items()
        if places and move not in _RESIZING
    ]
    if size := last_size(plan):
        ways = dict.fromkeys(_RESIZING[cut.move] for cut in plan if cut.move in _RESIZING)
        words.append(f"images {' and '.join(ways)} to {size[0]}×{size[1]}")
    return ", ".join(words) or "no cut"


def blind_spot(plan: list[Cut]) -> str | None:
    """What the cut model can no longer see, which held-out samples show only if they have it."""
    if any(cut.move == "margins" for cut in plan):
        return (
            "--shrink margins has trimmed the images, so the model does not see what lies near their edges."
        )
    return None


def layer_shares(folder: RunFiles, stage: int) -> list[LayerShares]:
    if not (folder.has(0, "layers.json") and folder.has(stage, "layers.json")):
        return []
    plan, taken, after = folder.plan(stage), folder.run().preprocessing, folder.layers(stage)
    factored = {name for cut in plan if cut.move == "rank" for name in cut.changes}
    size = last_size(plan)
    area = math.prod(size) / math.prod(taken.size) if size and isinstance(taken, Preprocessing) else 1
    # Where no move thins layers, one loses only the channels of dense layers that it read.
    thinning = [cut.move for cut in plan if cut.move not in (*_RESIZING, "rank", "depth")]
    thinned_by = thinning[-1] if thinning else "size" if size else "depth"
    found = []
    for name, whole in folder.layers(0).items():
        left = sum(
            after.get(each, 0) for each in ((f"{name}.0", f"{name}.1") if name in factored else (name,))
        )
        smaller = max(left, whole * area) if left else whole
        macs = defaultdict(float, kept=left, size=whole - smaller)
        macs["depth" if not left else "rank" if name in factored else thinned_by] += smaller - left
        found.append(LayerShares(name, macs))
    return found


def last_size(plan: list[Cut]) -> list[int] | None:
    sizes = [size for cut in plan if cut.move in _RESIZING for size in cut.changes.values()]
    return sizes[-1] if sizes else None
