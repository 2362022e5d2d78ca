"""`infoprune inspect`."""

import csv
import json
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
from pydantic_core import to_jsonable_python

from infoprune.errors import InputError, first_line
from infoprune.runs.records import Price
from infoprune.search.protection import is_protected
from infoprune.search.rules import RULES

from ..console import as_text, count, figure, table
from ..report.comparison import as_table, compared
from ..report.losses import CHANNEL_COLUMNS, PRICE_COLUMNS, channel_cells, price_cells, priced_stages
from ..report.overview import Overview, describe, overview
from ..report.scores import Row, score_rows, scored_stages
from ..store.folder import RunFolder

_PREVIEWED = ("ckmeans", "rank")


def main(arguments: Namespace) -> None:
    if arguments.json and arguments.csv:
        raise InputError("Give --json or --csv, not both.")
    if len(arguments.folders) == 1:
        _show_one(Path(arguments.folders[0]), arguments)
    elif arguments.csv or arguments.stage is not None or arguments.preview is not None:
        raise InputError("--csv, --stage and --remove are for one run at a time.")
    else:
        comparison = compared([RunFolder(each) for each in arguments.folders])
        print(json.dumps(to_jsonable_python(comparison)) if arguments.json else as_table(comparison))


def _show_one(path: Path, arguments: Namespace) -> None:
    view: Overview | None = None
    keep: list[str] = []
    stages: dict[int | None, list[Row]]
    priced: dict[int, tuple[list[Price], dict[str, np.ndarray]]] = {}
    if (
        path.name == "losses.npy" and RunFolder(path.resolve().parents[1]).exists()
    ):  # Its columns are named there.
        path, arguments.stage = (
            path.resolve().parents[1],
            int(path.resolve().parent.name.removeprefix("stage_")),
        )
    if path.is_file():
        stages = {None: _bare_scores(path)}
    else:
        folder = RunFolder(path)
        view, keep = overview(folder), folder.run().config["keep"] or []
        stages = dict(scored_stages(folder).items())
        shown = [stage for stage in priced_stages(folder) if arguments.stage in (None, stage)]
        priced = {stage: (folder.prices(stage), folder.channels(stage)) for stage in shown}
    if arguments.stage is not None:
        if arguments.stage not in [*stages, *priced, *range(len(view.stages) or 1 if view else 0)]:
            scored = ", ".join(str(stage) for stage in stages if stage) or "none"
            raise InputError(f"{path} has no scores for stage {arguments.stage}. Scored stages: {scored}.")
        stages = {stage: rows for stage, rows in stages.items() if stage == arguments.stage}
    if arguments.preview is not None:
        if not stages:
            raise InputError("There are no scores to preview from yet. Run with --stop-after score.")
        _preview(list(stages.values())[-1], arguments.preview, keep)

    if arguments.json:
        tables = [{"stage": stage, "units": rows} for stage, rows in stages.items()]
        searches = [
            {
                "stage": stage,
                "options": to_jsonable_python(prices),
                "channels": {name: each.tolist() for name, each in channels.items()},
            }
            for stage, (prices, channels) in priced.items()
        ]
        print(json.dumps((to_jsonable_python(view) or {}) | {"prices": searches, "scores": tables}))
    elif arguments.csv:
        _print_csv(stages)
    else:
        parts = []
        for stage, (prices, channels) in priced.items():
            cells = table(PRICE_COLUMNS, price_cells(prices), left=(0, 1, 7))
            parts.append(f"Stage {stage}'s losses, which chose the cut\n{cells}")
            parts += [table(CHANNEL_COLUMNS, channel_cells(channels))] if channels else []
        for number, rows in stages.items():
            parts.append(
                (f"Stage {number}'s scores of each unit's own output\n" if number else "") + _unit_table(rows)
            )
        print("\n\n".join(parts + ([describe(view)] if view else [])))


def _bare_scores(path: Path) -> list[Row]:
    try:
        scores = np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path} is neither a run folder nor an .npy file ({first_line(error)}).") from error
    if not isinstance(scores, np.ndarray) or scores.dtype.kind != "f" or scores.ndim > 2 or not scores.size:
        raise InputError(f"{path} holds no scores: expected floats of shape [rounds, units].")
    scores = np.atleast_2d(scores)
    scores = scores[np.isfinite(scores).any(1)]  # A round with no score at all was never finished.
    if not len(scores):
        raise InputError(f"{path} holds no finished round.")
    folder = RunFolder(path.resolve().parent.parent)
    units = folder.run().units if folder.exists() else []
    return score_rows(scores, units if len(units) == scores.shape[1] else None)


def _preview(rows: list[Row], amount: int, keep: list[str]) -> None:
    candidates = [row for row in rows if row["state"] in ("scored", "kept", "removed")]
    candidates = [row for row in candidates if not is_protected(row["name"], keep)]
    if not 1 <= amount <= len(candidates):
        raise InputError(f"--remove must be from 1 to {len(candidates)}, the units that can still go.")
    scores = np.array([row["score"] for row in candidates])
    for rule in _PREVIEWED:
        chosen = {
            candidates[index]["name"] for index in RULES[rule](scores, amount, np.random.default_rng(0))
        }
        for row in rows:
            row[f"{rule}_removes"] = row["name"] in chosen


def _unit_table(rows: list[Row]) -> str:
    columns = {
        "unit": [row["name"] for row in rows],
        "state": [row["state"] for row in rows],
        "score": [figure(row["score"], "#.4g") for row in rows],
        "± error": [figure(row["standard_error"], ".2g") for row in rows],
        "MACs": [row["macs"] and count(row["macs"]) for row in rows],
        "params": [row["params"] and count(row["params"]) for row in rows],
        "greedy step": [row["greedy_step"] for row in rows],
        "greedy loss": [figure(row["greedy_loss"], "#.4g") for row in rows],
    }
    for rule in _PREVIEWED if "rank_removes" in rows[0] else ():
        columns[rule] = ["remove" if row[f"{rule}_removes"] else "" for row in rows]
    columns = {name: cells for name, cells in columns.items() if any(cell is not None for cell in cells)}
    return table(list(columns), list(zip(*columns.values(), strict=True)), left=(0, 1))


def _print_csv(stages: dict[int | None, list[Row]]) -> None:
    rows: list[Row] = [{"stage": stage} | row for stage, rows in stages.items() for row in rows]
    writer = csv.DictWriter(sys.stdout, list(rows[-1]) if rows else ["stage", "name"], lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow(row | {"name": as_text(row["name"])})
