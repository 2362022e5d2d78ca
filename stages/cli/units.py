"""`infoprune units`."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

from infoprune.moves import moves_for
from infoprune.structure.graph import check_main_output
from infoprune.units import units_of

from ..config.parsing import configured
from ..console import count, say, table
from ..data.reading import data_home
from ..model.starting import starting_model
from ..setup.reach import NO_UNITS, most_that_can_go


def main(arguments: Namespace) -> None:
    with redirect_stdout(sys.stderr):  # The user's model may print.
        config = configured(arguments.settings)
        start = starting_model(config.source, None, data_home(config.dataset))
        moves = moves_for(start.model)
        depth: Any = moves["depth"](start.model, start.example())
        check_main_output(depth.structure.graph)
        structure, units = depth.structure, units_of(depth)
        others = [
            {
                "move": name,
                "name": place,
                "levels": [] if reason else move.levels(place),
                "of": move.full_level(place),
                "reason": reason,
            }
            for name in moves
            if name != "depth"
            for move in [moves[name](start.model, start.example(), structure)]
            for place, reason in move.candidates().items()
        ]
    graph, removable = structure.graph, [unit.name for unit in units if unit.removable]
    if arguments.json:
        most = {"units": len(removable), **depth.saving(removable)._asdict()}
        listed = [asdict(unit) for unit in units]
        sizes = {"macs": graph.macs, "params": graph.params}
        print(json.dumps(sizes | {"deepest_cut": most, "units": listed, "places": others}))
        if not units:
            say(NO_UNITS)
    elif units:
        rows = [
            (
                unit.name,
                count(unit.macs),
                f"{unit.macs / max(graph.macs, 1):.1%}",
                count(unit.params),
                "yes" if unit.removable else f"no: {unit.reason}",
            )
            for unit in units
        ]
        print(table(("unit", "MACs", "share", "params", "removable"), rows, left=(0, 4)))
        shape = "×".join(map(str, graph.ops[0].shape[1:])) + (" tokens" if start.tokenizer else "")
        print(f"\nThe model has {count(graph.macs)} MACs at {shape}, and {count(graph.params)} parameters.")
        macs, params = depth.saving(removable)
        print(most_that_can_go(graph, graph.macs - macs, graph.params - params, len(removable)))
    else:
        print(NO_UNITS)
    if not arguments.json and others:
        print("\nWith --shrink:")
        print(table(("move", "place", "can leave"), list(map(_cells, others)), left=(0, 1, 2)))


def _cells(place: dict[str, Any]) -> tuple[str, str, str]:
    levels = " ".join(map(str, place["levels"]))
    return place["move"], place["name"], f"{levels} of {place['of']}" if levels else f"all: {place['reason']}"
