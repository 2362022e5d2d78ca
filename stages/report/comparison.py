"""Runs side by side."""

from typing import Any

from ..config.forms import FIELDS, as_record, flag, shown
from ..config.settings import Config
from ..console import count, table
from ..store.folder import RunFolder
from .overview import Overview, overview


def compared(folders: list[RunFolder]) -> dict[str, Any]:
    """Each run's overview, the settings that differ, and what makes their figures hard to compare."""
    runs = [folder.run() for folder in folders]
    configs = [as_record(Config.of(run.config)) for run in runs]
    settings = {name: [each[name] for each in configs] for name in FIELDS if FIELDS[name]["used_by"]}
    cautions: dict[str, list[Any]] = {
        "They were measured on different data.": [
            run.fingerprints.get("test", run.fingerprints["val"]) for run in runs
        ],
        "They were timed in different ways.": [
            (each["runtime"], each["latency_batch"], each["latency_threads"], run.environment["device"])
            for each, run in zip(configs, runs, strict=True)
        ],
        "They do not count against the same teacher.": [run.fingerprints.get("teacher") for run in runs],
        "They have different metrics.": [run.metric for run in runs],
    }
    return {
        "runs": [overview(folder) for folder in folders],
        "differing_settings": {name: values for name, values in settings.items() if _differ(values)},
        "cautions": [text for text, values in cautions.items() if _differ(values)],
    }


def _differ(values: list[Any]) -> bool:
    return any(each != values[0] for each in values)


def as_table(comparison: dict[str, Any]) -> str:
    views = comparison["runs"]
    columns = [_figures(view) for view in views]
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [(name, *(column.get(name) for column in columns)) for name in names]
    rows += [(flag(name), *map(shown, values)) for name, values in comparison["differing_settings"].items()]
    return "\n".join([table(("", *(view.folder for view in views)), rows), *comparison["cautions"]])


def _figures(view: Overview) -> dict[str, str | None]:
    if not (scale := view.scale):
        return {"status": view.status}
    end = view.stages[view.result_stage or 0]
    figures = {
        "status": view.status,
        "speed-up": f"{end.speedup:.2f}×",
        "latency ms": f"{end.latency_ms:.2f}",
        "MACs": count(end.macs),
        "parameters": count(end.params),
        f"val {view.metric}": scale.value(end.val),
        f"test {view.metric}": None if end.test is None else scale.value(end.test),
    }
    if change := view.change:
        figures["change"] = f"{scale.change(change.top1)} ({scale.span(change.interval)})"
        figures["MB"] = f"{change.bytes_after / 1e6:.3g}"
    if view.verdict:
        figures["target"] = "met" if view.verdict.target_met else "collapsed" if view.collapse else "missed"
        figures["verdict"] = view.verdict.accuracy
    return figures
