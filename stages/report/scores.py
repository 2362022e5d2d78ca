"""Each unit's score and fate, as the rows of a table."""

import math
from typing import Any

import numpy as np

from infoprune.runs.reader import RunFiles
from infoprune.runs.records import UnitRecord

Row = dict[str, Any]


def score_rows(scores: np.ndarray, units: list[UnitRecord] | None) -> list[Row]:
    """Each unit with its mean score and that mean's standard error, if there are rounds that differ."""
    rows = []
    has_spread = np.nan_to_num(scores - scores[:1]).any()
    for index, column in enumerate(scores.T):
        scored = bool(np.isfinite(column).all())
        error = float(column.std(ddof=1)) / math.sqrt(len(column)) if scored and has_spread else None
        rows.append(
            {
                "name": units[index].name if units else f"unit {index}",
                "score": float(column.mean()) if scored else None,
                "standard_error": error,
                "macs": units[index].macs if units else None,
                "params": units[index].params if units else None,
                "state": "scored" if scored else "removed earlier",
                "greedy_step": None,
                "greedy_loss": None,
            }
        )
    return rows


def _unit_rows(folder: RunFiles, stage: int) -> list[Row]:
    prices = folder.prices(stage) if folder.has(stage, "prices.json") else []
    losses = {each.name: each.loss for each in prices if each.move == "depth"}
    units, chosen = folder.run().units, folder.manifest(stage).chosen
    rows = score_rows(folder.array(stage, "scores.npy"), units)
    for index, row in enumerate(rows):
        if row["state"] != "scored":
            continue
        if not units[index].removable:
            row["state"] = "not removable"
        elif chosen is not None:
            row["state"] = "removed" if row["name"] in chosen else "kept"
            if row["name"] in losses:
                row["greedy_step"] = chosen.index(row["name"]) + 1 if row["name"] in chosen else None
                row["greedy_loss"] = losses[row["name"]]
    return rows


def scored_stages(folder: RunFiles) -> dict[int, list[Row]]:
    stages = range(1, len(folder.results()) + 1)
    return {stage: _unit_rows(folder, stage) for stage in stages if folder.has(stage, "scores.npy")}
