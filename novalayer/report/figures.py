"""The report's figures, as SVG."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from server_app.run_directory import ClientFacts

Rows = Sequence[Mapping[str, Any]]

# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
_BLUE, _ORANGE, _GREY = "#0072B2", "#D55E00", "#666666"
_MOST_TICKS = 30
STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10,
    "svg.hashsalt": "novalayer",
    "text.parse_math": False,  # Class names are the user's text.
}


def accuracy_curves(rows: Rows) -> str | None:
    axes = _curves(rows, "accuracy")
    if axes is None:
        return None
    axes.set_ylim(0, 1.02)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _svg(axes)


def loss_curves(rows: Rows) -> str | None:
    axes = _curves(rows, "loss")
    if axes is None:
        return None
    axes.set_ylim(bottom=0)
    return _svg(axes)


def label_distribution(clients: Mapping[str, ClientFacts], classes: Sequence[str]) -> str | None:
    """Draw each client's size above its mix of classes, which stays readable at any number."""
    known = {c: facts.label_counts for c, facts in clients.items() if facts.label_counts}
    known = {c: counts for c, counts in known.items() if len(counts) == len(classes)}
    if not known:
        return None
    counts = np.array(list(known.values())).T
    totals = counts.sum(axis=0)
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    sizes, mix = figure.subplots(2, sharex=True, height_ratios=(1, 3))
    if len(known) <= 100:
        sizes.bar(range(len(known)), totals, color=_GREY)
    else:
        sizes.stairs(totals, np.arange(len(known) + 1) - 0.5, fill=True, color=_GREY)
    sizes.set_ylabel("Samples")
    shares = counts / np.maximum(totals, 1)
    image = mix.imshow(shares, aspect="auto", cmap="Blues", vmin=0, interpolation="none")
    figure.colorbar(
        image, ax=mix, label="Share of the client's samples", format=PercentFormatter(1, 0)
    )
    for axis, names in ((mix.xaxis, list(known)), (mix.yaxis, classes)):
        step = -(-len(names) // (_MOST_TICKS if axis is mix.xaxis else 20))
        axis.set_ticks(range(0, len(names), step), [name[:20] for name in names[::step]])
    mix.tick_params(axis="x", rotation=90 if max(map(len, known)) > 2 and len(known) > 8 else 0)
    mix.set(xlabel="Client", ylabel="Class")
    return _svg(mix)


def _curves(rows: Rows, measure: str) -> Axes | None:
    shared, own = f"global_{measure}", f"personal_{measure}"
    series = {shared: ("Global model", _BLUE), own: ("Personal models", _ORANGE)}
    if all(row[shared] == row[own] for row in rows):
        del series[own]
    if measure == "loss":
        series["train_loss"] = ("During training", _GREY)
    axes = Figure(figsize=(5, 3.4), layout="constrained").subplots()
    for key, (label, colour) in series.items():
        if points := [(row["round"], row[key]) for row in rows if row[key] is not None]:
            marker = "o" if len(points) <= 20 else ""
            axes.plot(*zip(*points, strict=True), label=label, color=colour, marker=marker, ms=3)
    if not axes.lines:
        return None
    axes.set(xlabel="Round", ylabel=measure.capitalize())
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    return axes


def _svg(axes: Axes) -> str:
    text, figure = io.StringIO(), axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
    )
    return text.getvalue()[text.getvalue().index("<svg") :]


def draw_all(
    rows: Rows, clients: Mapping[str, ClientFacts], classes: Sequence[str]
) -> dict[str, str | None]:
    with matplotlib.rc_context(STYLE):
        return {
            "accuracy": accuracy_curves(rows),
            "loss": loss_curves(rows),
            "labels": label_distribution(clients, classes),
        }
