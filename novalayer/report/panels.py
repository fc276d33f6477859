"""A figure with its words, the look that all figures share, and their files."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from task.common.storage import write_atomically

# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
BLUE, ORANGE, GREY = COLOURS[0], COLOURS[1], "#666666"
STYLE: dict[Any, Any] = {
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
    figure: Figure

    @property
    def is_wide(self) -> bool:
        return self.figure.get_figwidth() > _HALF_WIDTH


def drawn(*candidates: tuple[str, str, str, Figure | None]) -> list[Panel]:
    """Make a panel of each (name, title, caption, figure) that has a figure."""
    return [Panel(name, title, text, figure) for name, title, text, figure in candidates if figure]


def canvas(height: float = 3.4, *, wide: bool = False) -> Figure:
    return Figure(figsize=(_HALF_WIDTH * (2 if wide else 1), height), layout="constrained")


def gridded(figure: Figure) -> Axes:
    axes = figure.subplots()
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    return axes


def label_rounds(axes: Axes) -> None:
    axes.set_xlabel("Round")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def save(panels: Iterable[Panel], folder: Path, file_format: str) -> list[tuple[Panel, str]]:
    """Write each figure as a file, and return each panel with the SVG for the page."""
    shown = []
    for panel in panels:
        svg = _render(panel.figure, "svg")
        content = svg if file_format == "svg" else _render(panel.figure, file_format)
        write_atomically(folder / f"{panel.name}.{file_format}", content, durable=False)
        text = svg.decode()
        shown.append((panel, text[text.index("<svg") :]))
    return shown


def _render(figure: Figure, file_format: str) -> bytes:
    file = io.BytesIO()
    timeless = {"svg": dict.fromkeys(("Date", "Creator", "Format", "Type"))}
    figure.savefig(file, format=file_format, dpi=200, metadata=timeless.get(file_format))
    figure.set_layout_engine("none")  # The layout is the slowest part, and now it is done.
    return file.getvalue()
