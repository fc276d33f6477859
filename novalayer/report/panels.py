"""A figure with its caption, the look that all figures share, and their files."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from task.common import write_atomically

# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
BLUE, ORANGE = COLOURS[:2]
GREY = "#666666"
_STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "svg.hashsalt": "novalayer",
    "text.parse_math": False,  # Class names are the user's text.
}
_HALF_WIDTH = 5


@dataclass(frozen=True)
class Panel:
    name: str
    """The stem of its file."""
    title: str
    caption: str
    figure: Figure | None
    """`None` if there is nothing to draw, which leaves the panel out."""


def new_figure(height: float, *, wide: bool) -> Figure:
    return Figure(figsize=(_HALF_WIDTH * (2 if wide else 1), height), layout="constrained")


def new_axes(height: float = 3.4, *, wide: bool = False) -> Axes:
    """Return the only axes of a new figure."""
    axes = new_figure(height, wide=wide).subplots()
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    return axes


def label_rounds(axes: Axes) -> None:
    axes.set_xlabel("Round")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def save(panels: Iterator[Panel], folder: Path, file_format: str) -> list[tuple[Panel, str, bool]]:
    """Draw each panel into figures/. Return it with its SVG, and whether it needs a whole row."""
    shown = []
    with matplotlib.rc_context(_STYLE):  # `panels` is lazy, so the style covers its drawing too.
        for panel in panels:
            if panel.figure is None:
                continue
            _lay_out(panel.figure)
            svg = _render(panel.figure, "svg")
            content = svg if file_format == "svg" else _render(panel.figure, file_format)
            write_atomically(folder / f"figures/{panel.name}.{file_format}", content, durable=False)
            is_wide = panel.figure.get_figwidth() > _HALF_WIDTH
            shown.append((panel, svg[svg.index(b"<svg") :].decode(), is_wide))
    return shown


def _lay_out(figure: Figure) -> None:
    """Do this once, or `savefig` would do it for each format, and draw the figure twice."""
    engine = figure.get_layout_engine()
    assert engine is not None  # `new_figure` gave it one.
    engine.execute(figure)
    figure.set_layout_engine(None)


def _render(figure: Figure, file_format: str) -> bytes:
    file = io.BytesIO()
    no_metadata = {"svg": dict.fromkeys(("Date", "Creator", "Format", "Type"))}
    figure.savefig(file, format=file_format, dpi=200, metadata=no_metadata.get(file_format))
    return file.getvalue()
