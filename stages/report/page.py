"""The report's text and layout. Every name from the user is escaped."""

import io
import os
import shlex
from collections.abc import Iterable, Sequence
from html import escape
from itertools import groupby
from pathlib import Path

import numpy as np

from infoprune.runfiles import Record

from ..config import Config
from ..console import count, counted
from ..folder import RunFolder
from ..overview import STAGE_COLUMNS, overview, scored_stages, stage_cells
from ..settings import IN_MEMORY, as_flags
from . import charts

_MOST_CLASSES = 10


def render(folder: RunFolder, status: str | None) -> str:
    run, view, scores = folder.run(), overview(folder, status), scored_stages(folder)
    results, config = view["stages"], run["config"]
    names = [unit["name"] for unit in run["units"]]
    shared = os.path.commonprefix(names).rpartition(".")[0] if len(names) > 1 else ""  # noqa: RUF071
    labels = [name[len(shared) :].lstrip(".") for name in names]
    model, data = (
        Path(config[name] or default).name for name, default in (("model", "resnet20"), ("data", "digits"))
    )
    title = escape(f"{model.replace(IN_MEMORY, 'Your model')} on {data.replace(IN_MEMORY, 'your data')}")
    parts = [
        f"<h1>{title}</h1>",
        _answer(view, run),
        _table(STAGE_COLUMNS, stage_cells(view)) * bool(results),
    ]

    def section(heading: str, note: str, body: str) -> None:
        parts.append(f"<h2>{heading}</h2><p>{escape(note)}</p>{body}")

    section(
        "What was removed",
        "Units from input to output. Blue ones are kept; the others show the stage that removed them.",
        _map(names, labels, scores, view),
    )
    if scores:
        rule = "the given policy" if config["policy"] else f"the {config['select']} rule"
        note = (
            f"Each unit's {config['score']} score, with the standard error over "
            f"{counted(config['rounds'], 'round')}. "
            f"Higher means that its output tells more about the label. Blue units were kept by {rule}."
        )
        if rule == "the greedy rule":
            note += " That rule does not rank these bars: it measures what the whole network loses."
        section("Scores", note, charts.scores_chart(scores, labels))
    if len(results) > 1:
        section("Accuracy against cost", "Points are numbered by stage.", charts.trade_off_chart(results))
    if logs := _logs(folder, len(results)):
        note = "Retraining losses include the distillation terms." if config["distill"] else "Cross-entropy."
        section("Training", note, charts.training_chart(logs, results))
    if view["change"]:
        rows = _class_losses(folder, view["result_stage"], run["classes"])
        note = (
            f"Top-1 per class on the {view['change']['split']} images." if rows else "No class lost accuracy."
        )
        section(
            "Classes that lost most",
            note,
            _table(("class", "images", "before", "after", "change"), rows) * bool(rows),
        )
    setting = ", ".join(f"{name} {value}" for name, value in (run["versions"] | run["environment"]).items())
    section("To reproduce", setting, f"<pre>{escape(_command(config))}</pre>")
    style = Path(__file__).with_name("style.css").read_text("utf-8")
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        f'<meta name="viewport" content="width=device-width"><title>{title}</title><style>{style}</style>'
        f"</head><body>{''.join(parts)}</body></html>\n"
    )


def _answer(view: Record, run: Record) -> str:
    notices = []
    if view["next"]:
        notices.append(f"This run is {view['status']}; next is {view['next']}. {view['message'] or ''}")
    elif not view["change"]:
        notices.append("No stage kept within --max-drop, so the result is the starting model.")
    if run["val_flatters"]:
        notices.append(
            "The starting weights have probably seen the validation images, so that accuracy flatters."
        )
    html = "".join(f'<p class="notice">{escape(notice)}</p>' for notice in notices)
    if not (change := view["change"]):
        return html
    before, after = view["stages"][0], view["stages"][view["result_stage"]]
    key = "test_top1" if change["split"] == "test" else "val_top1"
    cards = {
        f"{change['speedup']:.2f}× as fast": (
            f"{after['latency_ms'] * change['speedup']:.2f} → {after['latency_ms']:.2f} ms for a batch of "
            f"{view['latency_batch']} on {run['environment']['device']}"
        ),
        f"{change['top1']:+.2f} ± {change['standard_error']:.2f} points": (
            f"top-1 {before[key]:.2f} → {after[key]:.2f} on {change['images']:,} {change['split']} images; "
            "± is one standard error"
        ),
        f"{change['macs_cut']:.0%} fewer MACs": (
            f"{count(before['params'])} → {count(after['params'])} parameters; "
            f"{len(after['removed'])} of {view['unit_count']} units removed"
        ),
    }
    shown = "".join(
        f'<div class="card"><b>{big}</b><span>{escape(small)}</span></div>' for big, small in cards.items()
    )
    return f'<div class="cards">{shown}</div>{html}'


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def row(tag: str, cells: Sequence[object]) -> str:
        return (
            "<tr>"
            + "".join(f"<{tag}>{escape('–' if cell is None else str(cell))}</{tag}>" for cell in cells)
            + "</tr>"
        )

    body = "".join(row("td", cells) for cells in rows)
    return f'<div class="scroll"><table>{row("th", header)}{body}</table></div>'


def _map(names: list[str], labels: list[str], scores: dict[int, list[Record]], view: Record) -> str:
    undone = {result["stage"] for result in view["stages"] if not result["held"]}
    removed_in = {
        row["name"]: stage
        for stage, rows in scores.items()
        for row in rows
        if row["state"] == "removed" and stage not in undone
    }
    html = ""
    for group, members in groupby(zip(names, labels, strict=True), lambda pair: pair[1].rpartition(".")[0]):
        boxes = ""
        for name, label in members:
            stage = removed_in.get(name, 0)
            boxes += (
                f'<span class="unit" style="background:{charts.stage_colour(stage)}" title="{escape(name)}">'
                f"{escape(label.rpartition('.')[2])}"
                f"<small>{f'stage {stage}' if stage else 'kept'}</small></span>"
            )
        html += f'<div>{escape(group)}</div><div class="units">{boxes}</div>'
    return f'<div class="map">{html}</div>'


def _logs(folder: RunFolder, stages: int) -> dict[int, np.ndarray]:
    contents = {stage: folder.read(stage, "train_log.csv") for stage in range(stages)}
    return {
        stage: np.genfromtxt(io.BytesIO(content), delimiter=",", skip_header=1, ndmin=2)
        for stage, content in contents.items()
        if content.count(b"\n") > 1
    }


def _class_losses(folder: RunFolder, stage: int, classes: list[str]) -> list[tuple[object, ...]]:
    accuracies = []
    for each in (0, stage):
        predictions = folder.array(each, "predictions.npy")
        assert predictions is not None
        labels, predicted = predictions.T
        images = np.bincount(labels, minlength=len(classes))
        accuracies.append(
            100 * np.bincount(labels, labels == predicted, len(classes)) / np.maximum(images, 1)
        )
    before, after = accuracies
    return [
        (
            classes[label],
            images[label],
            f"{before[label]:.1f}",
            f"{after[label]:.1f}",
            f"{after[label] - before[label]:+.1f}",
        )
        for label in np.argsort(after - before, kind="stable")[:_MOST_CLASSES]
        if after[label] < before[label]
    ]


def _command(stored: Record) -> str:
    settings: Record = {
        name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()
    }
    if IN_MEMORY not in settings.values():
        return shlex.join(["infoprune", "run", *as_flags(Config(**settings))])
    changed = {name: value for name, value in settings.items() if value != getattr(Config(), name)}
    arguments = (f"{name}={name if value == IN_MEMORY else repr(value)}" for name, value in changed.items())
    return f"infoprune.stages.run({', '.join(arguments)})"
