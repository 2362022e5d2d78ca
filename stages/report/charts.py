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

from ..judge.scale import Scale
from .scores import Row

KEPT = "#3d6fa8"
_REMOVED = ("#c8452f", "#b8740a", "#8d4fa8", "#2a8577", "#b5487e", "#6b7524")
_MOVES = {"kept": KEPT, "size": "#c9d1db", "width": "#e0a030", "rank": "#8d4fa8", "depth": "#c8452f"}
WIDTH = 9.6
_MOST_LABELS = 60


def stage_colour(stage: int) -> str:
    return _REMOVED[(stage - 1) % len(_REMOVED)] if stage else KEPT


def panels_of(
    rows: int, columns: int, height: float, sharex: bool = False, width: float = WIDTH
) -> tuple[Figure, list[Axes]]:
    figure = Figure((width, height), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, sharex=sharex).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#e1e6ec")
        axes.set_axisbelow(True)
    return figure, panels


def as_svg(figure: Figure, name: str) -> str:
    buffer = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, with its own fonts.
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return "<svg" + buffer.getvalue().partition("<svg")[2]


def layers_chart(layers: list[LayerShares]) -> str:
    shared = os.path.commonprefix([each.name for each in layers[:-2]]).rpartition(".")[0]  # noqa: RUF071
    labels = [each.name.removeprefix(shared).lstrip(".") for each in layers]
    figure, (axes,) = panels_of(1, 1, 2.6 + 0.06 * max(map(len, labels)))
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
    return as_svg(figure, "layers")


def _label_bars(axes: Axes, labels: list[str]) -> None:
    every = math.ceil(len(labels) / _MOST_LABELS)
    axes.set_xticks(range(0, len(labels), every), labels[::every], rotation=90, fontsize=8, parse_math=False)


def scores_chart(stages: dict[int, list[Row]], labels: list[str]) -> str:
    figure, panels = panels_of(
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
    return as_svg(figure, "scores")


def training_chart(logs: dict[int, list[LogRow]], results: list[Result], scale: Scale) -> str:
    figure, (losses, accuracies) = panels_of(1, 2, 3)
    for stage, log in logs.items():
        parts = np.array_split([(row.epoch, row.loss) for row in log], min(len(log), 150))
        bins = np.array([part.mean(0) for part in parts])
        losses.plot(*bins.T, "-" if len(bins) > 1 else "o", color=stage_colour(stage), label=f"stage {stage}")
        points = {log[-1].epoch: results[stage].val}
        points |= {row.epoch: row.val for row in log if row.val is not None}
        accuracies.plot(*zip(*sorted(points.items()), strict=True), ".-", color=stage_colour(stage))
    losses.set(xlabel="epoch of the stage", ylabel="training loss", yscale="log")
    accuracies.set(
        xlabel="epoch of the stage",
    )
    accuracies.set_ylabel(f"validation {scale.name}" + " (%)" * scale.in_points, parse_math=False)
    losses.legend(frameon=False)
    return as_svg(figure, "training")
