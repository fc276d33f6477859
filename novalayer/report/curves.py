"""Curves over rounds, bytes or time: the mean over seeds, in a band from the least to the most."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from novalayer.report.panels import COLOURS, canvas, gridded, label_rounds

Rows = Sequence[Mapping[str, Any]]
Across = Literal["round", "bytes", "time"]

_DASHES = ("-", "--", ":", "-.")
_MOST_MARKERS = 20
_LEGEND_COLUMN_CHARACTERS = 60


@dataclass(frozen=True)
class Series:
    label: str
    runs: Sequence[Rows]
    field: str
    style: int
    """Its place among the colours, so that an algorithm looks the same in every figure."""


def look(style: int) -> dict[str, Any]:
    dash, colour = divmod(style, len(COLOURS))
    return {"color": COLOURS[colour], "linestyle": _DASHES[dash % len(_DASHES)]}


def curves(series: Sequence[Series], quantity: str, across: Across = "round") -> Figure | None:
    """Return `None` if there is nothing to draw."""
    figure = canvas()
    axes = gridded(figure)
    for each in series:
        points = _points(each, across)
        if not len(points):
            continue
        x, y = points[:, :, 0].mean(axis=0), points[:, :, 1]
        style, marker = look(each.style), "o" if len(x) <= _MOST_MARKERS else ""
        axes.plot(x, y.mean(axis=0), label=each.label, marker=marker, ms=3, **style)
        if len(y) > 1:
            axes.fill_between(x, y.min(0), y.max(0), color=style["color"], alpha=0.15, lw=0)
    if not any(np.any(line.get_xdata()) for line in axes.lines):
        return None
    axes.set_ylabel(quantity)
    if all(each.field.endswith("accuracy") for each in series):
        as_percent(axes)
    else:
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1] or None)
    if across == "round":
        label_rounds(axes)
    elif across == "bytes":
        axes.xaxis.set_major_formatter(EngFormatter("B"))
        axes.locator_params(axis="x", nbins=5)
        axes.set_xlabel("Sent so far, in both directions")
    else:
        axes.set_xlabel("Seconds so far")
    legend_below(figure, axes)
    return figure


def accuracy_by_cost(series: Sequence[Series]) -> list[tuple[str, str, str, Figure | None]]:
    """Return the candidates for the panels of accuracy against bytes and against time."""
    captions: dict[Across, str] = {
        "bytes": "Training traffic only.",
        "time": "Wall time, with scoring and without start-up.",
    }
    return [
        (f"accuracy-by-{cost}", f"Accuracy against {cost}", text, curves(series, "Accuracy", cost))
        for cost, text in captions.items()
    ]


def as_percent(axes: Axes) -> None:
    low, high = axes.get_ylim()
    axes.set_ylim(max(min(low, high - 0.1), -0.01), min(max(high, 0.1), 1.01))
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.locator_params(axis="y", steps=[1, 2, 5, 10])


def legend_below(figure: Figure, axes: Axes) -> None:
    """Outside the axes it can hide no curve. The figure grows by the room that it needs."""
    handles, labels = axes.get_legend_handles_labels()
    columns = max(1, min(_LEGEND_COLUMN_CHARACTERS // (max(map(len, labels)) + 6), len(labels)))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)
    figure.set_figheight(figure.get_figheight() + 0.2 * -(-len(labels) // columns))


def _points(series: Series, across: Across) -> np.ndarray:
    """Return (run, round, x and y) for the rounds that every run has a value for."""
    by_run = []
    for rows in series.runs:
        steps = {
            "round": [1] * len(rows),
            "bytes": [row["bytes_up"] + row["bytes_down"] for row in rows],
            "time": [row["seconds"] for row in rows],
        }
        places = zip(np.cumsum(steps[across]), (row[series.field] for row in rows), strict=True)
        if found := {number: (x, y) for number, (x, y) in enumerate(places) if y is not None}:
            by_run.append(found)
    shared = sorted(set.intersection(*map(set, by_run))) if by_run else []
    return np.array([[found[number] for number in shared] for found in by_run if shared], float)
