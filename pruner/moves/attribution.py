"""What a plan's moves took: in words, and from each layer. Needs no torch."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

from ..errors import counted
from ..runs.reader import RunFiles
from ..runs.records import Cut, Preprocessing

_NOT_THINNING = ("rank", "depth", "sublayers", "vocabulary")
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
    if even := {name: kept for name, kept in changes["width"].items() if isinstance(kept, dict)}:
        sizes = {name: len(next(iter(kept.values()))) for name, kept in even.items()}
        nouns = {"neurons": "neuron", "heads": "head group"}
        known["width"] = f"{' and '.join(counted(n, nouns[name]) for name, n in sizes.items())} in each layer"
    known["sublayers"] = f"{len(changes['sublayers'])} attentions or MLPs removed"
    known["vocabulary"] = f"{len(changes['vocabulary'].get('tokens', ())):,} tokens kept"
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
    if any(cut.move == "vocabulary" for cut in plan):
        return (
            "--shrink vocabulary has dropped tokens that the texts did not use. Other words are spelt from "
            "smaller ones, which is slower and which the model has hardly seen. It has its own tokenizer."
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
    thinning = [cut.move for cut in plan if cut.move not in (*_RESIZING, *_NOT_THINNING)]
    thinned_by = thinning[-1] if thinning else "size" if size else "depth"
    head = [*after][-1] if any(cut.move == "vocabulary" for cut in plan) else None
    found = []
    for name, whole in folder.layers(0).items():
        left = sum(
            after.get(each, 0) for each in ((f"{name}.0", f"{name}.1") if name in factored else (name,))
        )
        smaller = max(left, whole * area) if left else whole
        macs = defaultdict(float, kept=left, size=whole - smaller)
        by = "vocabulary" if name == head else "rank" if name in factored else thinned_by
        macs[by if left else "depth"] += smaller - left
        found.append(LayerShares(name, macs))
    return found


def last_size(plan: list[Cut]) -> list[int] | None:
    sizes = [size for cut in plan if cut.move in _RESIZING for size in cut.changes.values()]
    return sizes[-1] if sizes else None
