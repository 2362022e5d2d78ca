"""The report's charts, as inline SVG."""

import io
import math
import os
import warnings

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from infoprune.moves.attribution import LayerShares
from infoprune.runs.records import LogRow, Result

from .scores import Row

KEPT = "#3d6fa8"
_REMOVED = ("#c8452f", "#b8740a", "#8d4fa8", "#2a8577", "#b5487e", "#6b7524")
_MOVES = {"kept": KEPT, "size": "#c9d1db", "width": "#e0a030", "rank": "#8d4fa8", "depth": "#c8452f"}
_WIDTH = 9.6
_MOST_LABELS = 60


def stage_colour(stage: int) -> str:
    return _REMOVED[(stage - 1) % len(_REMOVED)] if stage else KEPT


def _panels(rows: int, columns: int, height: float, sharex: bool = False) -> tuple[Figure, list[Axes]]:
    figure = Figure((_WIDTH, height), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, sharex=sharex).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#e1e6ec")
        axes.set_axisbelow(True)
    return figure, panels


def _svg(figure: Figure, name: str) -> str:
    buffer = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, with its own fonts.
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return "<svg" + buffer.getvalue().partition("<svg")[2]


def layers_chart(layers: list[LayerShares]) -> str:
    shared = os.path.commonprefix([each.name for each in layers[:-2]]).rpartition(".")[0]  # noqa: RUF071
    labels = [each.name.removeprefix(shared).lstrip(".") for each in layers]
    figure, (axes,) = _panels(1, 1, 2.6 + 0.06 * max(map(len, labels)))
    below = np.zeros(len(layers))
    for move, colour in (
        _MOVES | {move: _MOVES.get(move, _REMOVED[3]) for each in layers for move in each.macs}
    ).items():
        if (heights := np.array([each.macs[move] / 1e6 for each in layers])).any():
            axes.bar(range(len(layers)), heights, bottom=below, color=colour, label=move)
            below += heights
    _label_bars(axes, labels)
    axes.set(ylabel="MACs (millions)", xlim=(-1, len(layers)))
    figure.legend(loc="outside upper center", ncols=len(_MOVES), frameon=False)
    return _svg(figure, "layers")


def _label_bars(axes: Axes, labels: list[str]) -> None:
    every = math.ceil(len(labels) / _MOST_LABELS)
    axes.set_xticks(range(0, len(labels), every), labels[::every], rotation=90, fontsize=8, parse_math=False)


def scores_chart(stages: dict[int, list[Row]], labels: list[str]) -> str:
    figure, panels = _panels(
        len(stages), 1, 1.7 * len(stages) + 0.4 + 0.06 * max(map(len, labels)), sharex=True
    )
    for axes, (stage, rows) in zip(panels, stages.items(), strict=True):
        axes.bar(
            range(len(rows)),
            [row["score"] or 0 for row in rows],
            yerr=[math.nan if row["standard_error"] is None else row["standard_error"] for row in rows],
            color=[stage_colour(stage if row["state"] == "removed" else 0) for row in rows],
            error_kw={"linewidth": 1},
        )
        axes.set_ylabel(f"stage {stage}")
        axes.set_xlim(-1, len(rows))
    _label_bars(panels[-1], labels)
    return _svg(figure, "scores")


def trade_off_chart(results: list[Result], metric: str) -> str:
    figure, panels = _panels(1, 2, 3)
    costs = {
        "MACs (millions)": [result.macs / 1e6 for result in results],
        # Each stage was timed in turns with stage 0, so ratios are steadier than separate timings.
        "latency (ms)": [results[0].latency_ms / result.speedup for result in results],
    }
    for axes, (label, cost) in zip(panels, costs.items(), strict=True):
        for key, name, colour in (("val", "validation", "#98a4b3"), ("test", "test", KEPT)):
            if getattr(results[0], key) is not None:
                accuracies = [getattr(result, key) for result in results]
                held = [(cost[each.stage], getattr(each, key)) for each in results if each.held]
                axes.plot(*zip(*held, strict=True), "o-", color=colour, label=name)
                axes.plot(cost, accuracies, "o", color=colour, fillstyle="none")
        for stage, point in enumerate(zip(cost, accuracies, strict=True)):
            axes.annotate(str(stage), point, xytext=(0, 6), textcoords="offset points", ha="center")
        axes.set(xlabel=label, ylabel=f"{metric} (%)", xlim=(0, 1.08 * max(cost)))
        axes.margins(y=0.2)
    panels[0].legend(frameon=False)
    return _svg(figure, "trade-off")


def training_chart(logs: dict[int, list[LogRow]], results: list[Result], metric: str) -> str:
    figure, (losses, accuracies) = _panels(1, 2, 3)
    for stage, log in logs.items():
        parts = np.array_split([(row.epoch, row.loss) for row in log], min(len(log), 150))
        bins = np.array([part.mean(0) for part in parts])
        losses.plot(*bins.T, "-" if len(bins) > 1 else "o", color=stage_colour(stage), label=f"stage {stage}")
        points = {log[-1].epoch: results[stage].val}
        points |= {row.epoch: row.val for row in log if row.val is not None}
        accuracies.plot(*zip(*sorted(points.items()), strict=True), ".-", color=stage_colour(stage))
    losses.set(xlabel="epoch of the stage", ylabel="training loss", yscale="log")
    accuracies.set(xlabel="epoch of the stage", ylabel=f"validation {metric} (%)")
    losses.legend(frameon=False)
    return _svg(figure, "training")
