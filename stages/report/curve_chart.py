"""The chart that the report leads with: each stage's change of quality against its latency."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator

from ..judge.cautions import int8_alone
from ..judge.change import loss_of
from ..judge.choice import Choice
from .charts import KEPT, WIDTH, as_svg, panels_of

_PICK, _LIMIT, _INT8, _CURVE = "#1c6b3c", "#c8452f", "#8d4fa8", "#7d8a9a"
_NARROW = 3.9  # Inches, for a phone.
_DEEPEST = 8  # Limits. A ruined stage is drawn at the edge, or it would flatten all the others.


def curve_chart(choice: Choice, is_narrow: bool) -> str:
    stages, scale, limit = choice.curve.stages, choice.scale, choice.limit
    figure, (axes,) = panels_of(1, 1, 4.0, width=_NARROW if is_narrow else WIDTH)
    # Each stage was timed in turns with stage 0, so ratios are steadier than separate timings.
    start_ms = choice.end.latency_ms * choice.end.speedup
    ms = np.array([start_ms / each.speedup for each in stages])
    losses = [loss_of(choice.folder, stages, each.stage) for each in stages]
    mean, low, high = np.array([(each.mean, each.low, each.high) for each in losses]).T
    worst = min(high.max(), max(_DEEPEST * limit, 1.5 * high[choice.stage], 2 * np.median(high - mean)))
    best, worst = min(low.min(), 0), max(worst, limit)
    margin = 0.08 * (worst - best) or 1
    is_off, heights = mean > worst, -scale.sign * np.minimum(mean, worst + margin / 2)

    axes.axhline(0, color="#b9c2cd", linewidth=1)
    axes.axhline(
        -scale.sign * limit,
        color=_LIMIT,
        linestyle="--",
        linewidth=1.2,
        label=f"limit: {scale.amount(limit)}",
    )
    last_trained = {(each.macs, each.params): each.stage for each in stages}
    line = sorted({0, *last_trained.values()}, key=ms.__getitem__)
    estimates = -scale.sign * np.array(choice.curve.losses)
    axes.plot(ms[line], estimates[line], color=_CURVE, linewidth=1.5, label="curve on validation")
    axes.vlines(ms, -scale.sign * low, -scale.sign * high, color=KEPT, linewidth=1.3)
    split = "validation" if choice.start.test is None else "test"
    axes.plot(ms[~is_off], heights[~is_off], "o", color=KEPT, markersize=5.5, label=f"measured on {split}")
    if is_off.any():
        axes.plot(
            ms[is_off], heights[is_off], "v" if scale.sign > 0 else "^", color=KEPT, label="off the scale"
        )
    ring: dict[str, Any] = {"linestyle": "", "fillstyle": "none", "markersize": 14, "markeredgewidth": 2}
    axes.plot(
        ms[choice.stage],
        heights[choice.stage],
        marker="o",
        color=_PICK,
        label=f"the pick: stage {choice.stage}",
        **ring,
    )
    shown = list(ms)
    if speedup := int8_alone(choice)[1]:
        shown.append(start_ms / speedup)
        axes.axvline(
            shown[-1],
            color=_INT8,
            linestyle=":",
            linewidth=1.6,
            label=f"{choice.run.quantisation} alone: {speedup:.2f}×",
            zorder=1,
        )

    axes.set(xscale="log", xlim=(min(shown) / 1.12, max(shown) * 1.12), xlabel="latency (ms); left is faster")
    axes.set_ylim(*sorted(-scale.sign * np.array([best - margin, worst + margin])))
    unit = " (points)" if scale.in_points else "; lower is better" if scale.sign < 0 else ""
    axes.set_ylabel(f"change{' (%)' * scale.in_percent}{unit}")
    places = np.geomspace(min(shown), max(shown), 4 if is_narrow else 7)
    ticks = sorted({float(f"{each:.2g}") for each in places})
    axes.set_xticks(ticks, [f"{each:g}" for each in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
    _label_stages(axes, choice, ms, heights, is_narrow)
    figure.legend(
        loc="outside lower center", ncols=2 if is_narrow else 3, frameon=False, fontsize=9, columnspacing=1
    )
    return as_svg(figure, f"curve {is_narrow}")


def _label_stages(axes: Axes, choice: Choice, ms: np.ndarray, heights: np.ndarray, is_narrow: bool) -> None:
    """In a row above the plot, pushed apart, and each tied to its point. So no two can overlap."""
    left, right = np.log(axes.get_xlim())
    room = 0.95 * (_NARROW - 1 if is_narrow else WIDTH - 1) * 72  # The plot is at least so many points wide.
    has_speeds = room / len(ms) >= 38
    gap = min((38 if has_speeds else 16) / room, 1 / len(ms))
    places = spread((np.log(ms) - left) / (right - left), gap)
    for stage, x, y, place in zip(choice.curve.stages, ms, heights, places, strict=True):
        is_pick, across = stage.stage == choice.stage, axes.get_xaxis_transform()
        tie: dict[str, Any] = {"color": "#c9d1db", "linewidth": 0.7, "clip_on": False, "zorder": 0.8}
        axes.vlines(x, y, axes.get_ylim()[1], **tie)
        axes.plot(
            [x, np.exp(left + place * (right - left))], [1, 1.05], transform=across, scalex=False, **tie
        )
        style: dict[str, Any] = {
            "transform": axes.transAxes,
            "ha": "center",
            "fontsize": min(9.5, gap * room / 1.6),
            "color": _PICK if is_pick else "#1d2733",
            "fontweight": "bold" if is_pick else "normal",
        }
        axes.text(place, 1.13 if has_speeds else 1.07, str(stage.stage), gid=f"label-{stage.stage}", **style)
        if has_speeds:
            axes.text(place, 1.07, f"{stage.speedup:.{1 if stage.speedup < 10 else 0}f}×", **style)


def spread(places: np.ndarray, gap: float) -> np.ndarray:
    """Move them apart until neighbours are `gap` from each other, in their order and within 0 to 1."""
    order = np.argsort(places, kind="stable")
    offsets = gap * np.arange(len(places))
    packed = places[order] - offsets
    packed = (np.maximum.accumulate(packed) + np.minimum.accumulate(packed[::-1])[::-1]) / 2
    return (packed.clip(gap / 2, 1 - gap / 2 - offsets[-1]) + offsets)[np.argsort(order)]
