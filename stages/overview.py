"""What a run folder says, as plain records for `inspect`, the report and the closing table."""

import math
import shlex

import numpy as np

from infoprune.runfiles import Record

from .console import count, figure, table
from .folder import RunFolder


def overview(folder: RunFolder, status: str | None = None) -> Record:
    run, results = folder.run(), folder.results()
    summary = {"status": status} if status else folder.summary()
    if summary["status"] == "running" and not folder.is_being_written():
        summary = {"status": "interrupted"}
    return {
        "folder": str(folder.path),
        "status": summary["status"],
        "message": summary.get("message"),
        "next": None if summary["status"] == "finished" else _next_work(folder, len(results)),
        "result_stage": folder.result_stage(),
        "latency_batch": run["config"]["latency_batch"],
        "unit_count": len(run["units"]),
        "stages": results,
        "change": _change(folder, results),
    }


def _next_work(folder: RunFolder, stage: int) -> str:
    if not stage:
        return "stage 0 training"
    if folder.manifest(stage - 1).get("is_last"):
        return "the report"
    scored, selected = (folder.has(stage, name) for name in ("scores.npy", "policy.npy"))
    return f"stage {stage} {'retraining' if selected else 'selection' if scored else 'scoring'}"


def _change(folder: RunFolder, results: list[Record]) -> Record | None:
    """From stage 0 to the result. Both saw the same images, so the error is that of paired differences."""
    stage = folder.result_stage()
    if not stage:
        return None
    before, after = (folder.array(each, "predictions.npy") for each in (0, stage))
    assert before is not None and after is not None
    gained = (after[:, 0] == after[:, 1]).astype(float) - (before[:, 0] == before[:, 1])
    return {
        "split": "validation" if results[0]["test_top1"] is None else "test",
        "images": len(gained),
        "top1": 100 * float(gained.mean()),
        "standard_error": 100 * float(gained.std()) / math.sqrt(max(1, len(gained) - 1)),
        "speedup": results[stage]["speedup"],
        "macs_cut": 1 - results[stage]["macs"] / max(1, results[0]["macs"]),
        "params_cut": 1 - results[stage]["params"] / results[0]["params"],
    }


def score_rows(scores: np.ndarray, units: list[Record]) -> list[Record]:
    """Each unit with its mean score and that mean's standard error, if there are rounds that differ."""
    rows = []
    has_spread = np.nan_to_num(scores - scores[:1]).any()
    for unit, column in zip(units, scores.T, strict=True):
        scored = bool(np.isfinite(column).all())
        error = float(column.std(ddof=1)) / math.sqrt(len(column)) if scored and has_spread else None
        rows.append(
            {
                "name": unit["name"],
                "score": float(column.mean()) if scored else None,
                "standard_error": error,
                "macs": unit.get("macs"),
                "params": unit.get("params"),
                "state": "scored" if scored else "removed earlier",
                "greedy_step": None,
                "greedy_loss": None,
            }
        )
    return rows


def unit_rows(folder: RunFolder, stage: int) -> list[Record] | None:
    """The stage's scores and what became of each unit; None before it has scores."""
    scores, losses = folder.array(stage, "scores.npy"), folder.array(stage, "greedy.npy")
    if scores is None:
        return None
    units, chosen = folder.run()["units"], folder.manifest(stage).get("chosen")
    rows = score_rows(scores, units)
    for index, row in enumerate(rows):
        if row["state"] != "scored":
            continue
        if not units[index]["removable"]:
            row["state"] = "not removable"
        elif chosen:
            row["state"] = "removed" if row["name"] in chosen else "kept"
            step = chosen.index(row["name"]) if row["name"] in chosen else len(chosen) - 1
            if losses is not None and np.isfinite(losses[step, index]):
                row["greedy_step"] = step + 1 if row["name"] in chosen else None
                row["greedy_loss"] = float(losses[step, index])
    return rows


def scored_stages(folder: RunFolder) -> dict[int, list[Record]]:
    stages = {stage: unit_rows(folder, stage) for stage in range(1, len(folder.results()) + 1)}
    return {stage: rows for stage, rows in stages.items() if rows}


STAGE_COLUMNS = ("stage", "units", "MACs", "params", "val top-1", "test top-1", "latency ms", "speed-up", "")


def stage_cells(view: Record) -> list[tuple[object, ...]]:
    return [
        (
            stage["stage"],
            view["unit_count"] - len(stage["removed"]),
            count(stage["macs"]),
            count(stage["params"]),
            figure(stage["val_top1"], ".2f"),
            figure(stage["test_top1"], ".2f"),
            # A pruned model is timed in turns with the original, whose time then stands beside it.
            f"{stage['latency_ms']:.2f}"
            + f" of {stage['latency_ms'] * stage['speedup']:.2f}" * bool(stage["stage"]),
            f"{stage['speedup']:.2f}×",
            "past --max-drop"
            if not stage["held"]
            else "result" * (stage["stage"] == view["result_stage"] and view["next"] is None),
        )
        for stage in view["stages"]
    ]


def describe(view: Record) -> str:
    lines = [table(STAGE_COLUMNS, stage_cells(view), left=(8,)), ""] if view["stages"] else []
    if change := view["change"]:
        lines.append(
            f"{change['speedup']:.2f}× as fast at a batch of {view['latency_batch']}, "
            f"with {change['macs_cut']:.0%} "
            f"fewer MACs. Top-1 on {change['images']:,} {change['split']} images changed by "
            f"{change['top1']:+.2f} ± {change['standard_error']:.2f} points."
        )
    elif view["next"] is None:
        lines.append("No stage kept within --max-drop, so the result is the starting model.")
    folder = shlex.quote(view["folder"])
    if view["next"] is None:
        lines.append(f"Status: finished. The report is {view['folder']}/report.html")
    elif view["status"] == "running":
        lines.append(f"Status: running, at {view['next']}.")
    else:
        lines.append(f"Status: {view['status']}. {view['message'] or ''}".rstrip())
        lines.append(f"Next is {view['next']}. Continue with: infoprune resume {folder}")
    return "\n".join(lines)
