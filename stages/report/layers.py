"""What each move took from each layer of the starting model."""

import math
from typing import NamedTuple

from infoprune.saved.files import RunFiles
from infoprune.saved.records import Preprocessing, Result


class LayerShares(NamedTuple):
    name: str
    macs: dict[str, float]  # Those that are "kept", and those that each move took.


def layer_shares(folder: RunFiles, result: Result) -> list[LayerShares]:
    """Empty for a run from before layers were listed."""
    if not (folder.has(0, "layers.json") and folder.has(result.stage, "layers.json")):
        return []
    plan, taken, after = folder.plan(result), folder.run().preprocessing, folder.layers(result.stage)
    factored = {name for cut in plan if cut.move == "rank" for name in cut.changes}
    sizes = [size for cut in plan if cut.move == "size" for size in cut.changes.values()]
    area = math.prod(sizes[-1]) / math.prod(taken.size) if sizes and isinstance(taken, Preprocessing) else 1
    narrowed = any(cut.move == "width" for cut in plan)
    found = []
    for name, whole in folder.layers(0).items():
        left = sum(
            after.get(each, 0) for each in ((f"{name}.0", f"{name}.1") if name in factored else (name,))
        )
        # Without `width`, a layer is thinned only by the removal of dense layers that it read.
        thinning = "rank" if name in factored else "width" if narrowed else "size" if sizes else "depth"
        smaller = max(left, whole * area) if left else whole
        macs = {"kept": left, "size": whole - smaller, "width": 0, "rank": 0, "depth": 0}
        macs[thinning if left else "depth"] += smaller - left
        found.append(LayerShares(name, macs))
    return found
