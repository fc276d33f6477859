"""Writes a table of figures for a terminal, and as Markdown and LaTeX."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from tabulate import SEPARATING_LINE, tabulate

NOTHING = "-"

_MARKDOWN_ESCAPES = str.maketrans({mark: "\\" + mark for mark in "\\|<>$*_`[]~&"})
# tabulate escapes the rest. A row's leading [ or * would be read as an argument of \\.
_LATEX_ESCAPES = str.maketrans(
    {"±": r"$\pm$", "²": r"$^2$", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
)


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    note: str

    def plain(self) -> str:
        titles = []
        for title, *cells in zip(self.header, *self.rows, strict=True):
            width = max(map(len, title.split() + cells))  # Titles wrap, and figures never do.
            titles.append(textwrap.fill(title, width))
        # The titles go in as a row, since tabulate pads a header and so widens the table.
        return f"{_tabulated([], [titles, SEPARATING_LINE, *self.rows], 'simple')}\n{self.note}"

    def markdown(self) -> str:
        header, *rows = [list(map(markdown_text, line)) for line in (self.header, *self.rows)]
        return f"{_tabulated(header, rows, 'pipe')}\n\n{markdown_text(self.note)}\n"

    def latex(self) -> str:
        body = _tabulated(self.header, self.rows, "latex_booktabs").translate(_LATEX_ESCAPES)
        return latex_comment(f"Needs \\usepackage{{booktabs}}. {self.note}") + f"{body}\n"


def markdown_text(text: str) -> str:
    return text.translate(_MARKDOWN_ESCAPES)


def latex_comment(line: str) -> str:
    return f"% {line.replace('±', '+-').replace('²', '2')}\n"


def _tabulated(header: list[str], rows: Sequence[Sequence[str]], style: str) -> str:
    """The first column holds names, and the others figures that are already formatted."""
    return tabulate(rows, header, style, disable_numparse=True, stralign="right", colalign=["left"])
