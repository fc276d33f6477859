"""Curves over rounds, bytes or time: the mean over seeds, in a band from the least to the most."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from novalayer.report.metric import Metric
from novalayer.report.panels import COLOURS, GREY, Panel, label_rounds, new_axes, shortened

Across = Literal["round", "bytes", "time"]
Reader = Callable[[Mapping[str, Any]], float | None]

_DASHES = ("-", "--", ":", "-.")
_MOST_MARKERS = 20
_UNNAMED = re.compile(r"_child\d+|_nolegend_|")
_LEGEND_COLUMN_CHARACTERS = 60


@dataclass(frozen=True)
class Series:
    label: str
    runs: Sequence[Sequence[Mapping[str, Any]]]
    read: Reader
    """Takes the value from a row."""
    style: int
    """Its place among the colours, so that an algorithm looks the same in every figure."""


def line_style(style: int) -> dict[str, Any]:
    dash, colour = divmod(style, len(COLOURS))
    return {"color": COLOURS[colour], "linestyle": _DASHES[dash % len(_DASHES)]}


def curves(
    series: Sequence[Series], metric: Metric, across: Across = "round", kept: int | None = None
) -> Figure | None:
    """Return `None` if there is nothing to draw. `kept` is a round to mark."""
    axes = new_axes()
    for each in series:
        points = _points(each, across)
        if not len(points):
            continue
        x, y = points[:, :, 0].mean(axis=0), points[:, :, 1]
        style = line_style(each.style)
        marker = "o" if len(x) <= _MOST_MARKERS else ""
        axes.plot(x, y.mean(axis=0), label=each.label, marker=marker, ms=3, **style)
        if len(y) > 1:
            axes.fill_between(x, y.min(0), y.max(0), color=style["color"], alpha=0.15, lw=0)
    if not any(np.any(line.get_xdata()) for line in axes.lines):
        return None
    label_scores(axes, metric)
    if kept is not None:
        axes.axvline(kept, color=GREY, lw=1, ls=":", label=f"Kept: round {kept}")
    if across == "round":
        label_rounds(axes)
    elif across == "bytes":
        axes.xaxis.set_major_formatter(EngFormatter("B"))
        axes.locator_params(axis="x", nbins=5)
        axes.set_xlabel("Sent so far, in both directions")
    else:
        axes.set_xlabel("Seconds so far")
    return with_legend(axes)


def by_cost(
    by_bytes: Sequence[Series], by_time: Sequence[Series], metric: Metric
) -> Iterator[Panel]:
    stem, title = file_stem(metric), metric.title
    figure = curves(by_bytes, metric, "bytes")
    yield Panel(f"{stem}-by-bytes", f"{title} against bytes", "Training traffic only.", figure)
    caption = "Wall time, with scoring and without start-up."
    figure = curves(by_time, metric, "time")
    yield Panel(f"{stem}-by-time", f"{title} against time", caption, figure)


def file_stem(metric: Metric) -> str:
    """A user's own metric may have a name that no file can."""
    return "accuracy" if metric.name == "accuracy" else "score"


def label_scores(axes: Axes, metric: Metric) -> None:
    """Name and scale the vertical axis, once the values are drawn."""
    axes.set_ylabel(shortened(metric.title, 40))
    low, high = axes.get_ylim()
    margin = max(0.1 - (high - low), 0) / 2  # A narrow range would make noise look large.
    if metric.is_percentage:
        axes.set_ylim(max(low - margin, -0.01), min(high + margin, 1.01))
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
        axes.locator_params(axis="y", steps=[1, 2, 5, 10])
    elif metric.is_up_to_one:
        axes.set_ylim(low - margin, min(high + margin, 1.01))
    elif metric.sign < 0 and axes.dataLim.y0 >= 0:
        axes.set_ylim(0, 1.05 * high or None)


def with_legend(axes: Axes) -> Figure:
    """Return the figure, grown by a legend below the axes, where it can hide no curve."""
    figure = cast(Figure, axes.figure)
    # matplotlib's own search would leave out a name that starts with an underscore.
    drawn = {
        each: str(each.get_label()) for each in (*axes.lines, *axes.patches, *axes.collections)
    }
    handles = [each for each, label in drawn.items() if not _UNNAMED.fullmatch(label)]
    labels = [shortened(drawn[each], _LEGEND_COLUMN_CHARACTERS) for each in handles]
    columns = max(1, min(_LEGEND_COLUMN_CHARACTERS // (max(map(len, labels)) + 6), len(labels)))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)
    figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(len(labels) / columns))
    return figure


def _points(series: Series, across: Across) -> np.ndarray:
    """Return (run, round, x and y) for the rounds that every run has a value for."""
    by_run = []
    for rows in series.runs:
        steps = {
            "round": [1] * len(rows),
            "bytes": [row["bytes_up"] + row["bytes_down"] for row in rows],
            "time": [row["seconds"] for row in rows],
        }
        x = np.cumsum(steps[across])
        y = [series.read(row) for row in rows]
        found = {i: (x[i], y[i]) for i in range(len(rows)) if y[i] is not None}
        if found:
            by_run.append(found)
    shared = sorted(set.intersection(*map(set, by_run))) if by_run else []
    return np.array([[found[i] for i in shared] for found in by_run if shared], float)
