"""A comparison's table, for a terminal and as Markdown and LaTeX."""

import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tabulate import SEPARATING_LINE, tabulate

from novalayer.comparison.sheets import write_sheets
from novalayer.comparison.summary import Estimate, Line, Summary
from novalayer.launch.display import one_line, say
from novalayer.report.metric import ACCURACY, Metric, leading
from novalayer.report.wording import pooling_note
from task.common import list_few, write_atomically

_NOTHING = "-"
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


def table_of(summary: Summary) -> Table:
    lines, metric = summary.lines, summary.metric
    baseline = "first" if summary.schedule.has_one_contestant else summary.schedule.baseline
    written = _writer(metric, lines)

    def means(measure: str, write: Callable[..., str] = written, **style: object) -> list[str]:
        return [write(line.estimate(measure), **style) for line in lines]

    unit = " %" if metric.is_percentage else ""
    columns = [
        ("Algorithm", [one_line(line.cell.label) for line in lines]),
        ("Seeds", [str(len(line.figures)) for line in lines]),
        (_title(metric), [written(line.score(metric), interval=True) for line in lines]),
        (f"vs {one_line(baseline)}", means("difference", interval=True, sign="+")),
        (f"Global{unit}", [written(line.score(metric, "global")) for line in lines]),
        (f"Validation{unit}", means("validation")),
        (f"Worst tenth{unit}", means("worst_tenth")),
        ("Better than alone %", means("better_than_alone", _writer(ACCURACY, lines))),
    ]
    beside = [other for other in leading(summary.metrics) if other != metric][:1]
    for other in beside:
        write = _writer(other, lines)
        columns.append((_title(other), [write(line.score(other)) for line in lines]))
    columns += [
        ("Kept round", [_amount(line.estimate("kept_round")) for line in lines]),
        (f"Rounds to {_target(summary)}", [_rounds(line) for line in lines]),
        ("MB sent", [_amount(line.estimate("bytes"), unit=1e6) for line in lines]),
        ("Seconds", [_amount(line.estimate("seconds")) for line in lines]),
    ]
    filled = [[title, *cells] for title, cells in columns if set(cells) != {_NOTHING}]
    header, *rows = map(list, zip(*filled, strict=True))
    return Table(header, rows, _note(summary, [metric, *beside]))


def _note(summary: Summary, shown: list[Metric]) -> str:
    sentences = [
        f"Means over seeds, of each client's own model on its {summary.held_out} samples "
        f"{summary.when}. ± is a 95% confidence interval, and differences are paired by seed."
    ]
    if summary.metric.sign < 0:
        sentences.append(f"A lower {summary.metric.label} is better.")
    sentences += filter(None, (pooling_note(m, summary.metrics, summary.spec) for m in shown))
    if any(run.kept for run in summary.counted):
        sentences.append("Choose settings by the Validation column, which the rounds count on too.")
    if not any(line.cell.contestant == "local" for line in summary.lines):
        sentences.append("Add local to the algorithms to see who does better than alone.")
    partial = [
        run.path.name for run in summary.counted if (run.kept or run.metrics[-1])["not_evaluated"]
    ]
    if partial:
        sentences.append(f"Some clients are missing from the last scores of {list_few(partial)}.")
    undefined = [run.path.name for run in summary.counted if summary.metric.of(run) is None]
    if undefined:
        sentences.append(f"The {summary.metric.label} is not defined for {list_few(undefined)}.")
    return one_line(" ".join(sentences))


def show(summary: Summary) -> None:
    table = table_of(summary)
    titles = []
    for title, *cells in zip(table.header, *table.rows, strict=True):
        width = max(map(len, title.split() + cells))  # Titles wrap, and figures never do.
        titles.append(textwrap.fill(title, width))
    # The titles go in as a row, since tabulate pads a header and so widens the table.
    say(_tabulated([], [titles, SEPARATING_LINE, *table.rows], "simple"))
    say(table.note)
    for name, problem in summary.problems.items():
        say(f"{name} does not count: {problem.splitlines()[0]}", warning=True)


def write_all(summary: Summary, folder: Path) -> None:
    table = table_of(summary)
    write_atomically(folder / "summary.md", _markdown(table).encode())
    write_atomically(folder / "summary.tex", _latex(table).encode())
    write_sheets(summary, folder)


def _title(metric: Metric) -> str:
    return one_line(metric.title) + (" %" if metric.is_percentage else "")


def _target(summary: Summary) -> str:
    metric = summary.target_metric
    targets = {line.target for line in summary.lines if line.target is not None}
    if len(targets) != 1:
        return "95% of baseline" if metric.sign > 0 else "105% of baseline"
    text = f"{100 * min(targets):g}%" if metric.is_percentage else f"{min(targets):g}"
    return text if metric == summary.metric else f"{text} {metric.label}"


def _writer(metric: Metric, lines: Sequence[Line]) -> Callable[..., str]:
    """Return what writes the figures of one metric, all with the same decimals."""
    scale, decimals = (100, 2) if metric.is_percentage else (1, 4)
    if not (metric.is_percentage or metric.is_up_to_one):
        scores = filter(None, (line.score(metric) for line in lines))
        least = min((abs(score.mean) for score in scores if score.mean), default=1)
        decimals = max(1, 3 - math.floor(math.log10(least)))

    def written(estimate: Estimate | None, *, interval: bool = False, sign: str = "") -> str:
        if estimate is None:
            return _NOTHING
        text = f"{scale * estimate.mean:{sign}.{decimals if interval else decimals - 1}f}"
        if interval and estimate.margin is not None:
            return f"{text} ± {scale * estimate.margin:.{decimals}f}"
        return text

    return written


def _amount(estimate: Estimate | None, unit: float = 1) -> str:
    if estimate is None:
        return _NOTHING
    value = estimate.mean / unit
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _rounds(line: Line) -> str:
    """A mean over only the seeds that got there would flatter, so it says how many did."""
    found = line.estimate("rounds_to_target")
    if found is None:
        return "never" if line.figures and line.target is not None else _NOTHING
    share = f" ({found.count} of {len(line.figures)})" if found.count < len(line.figures) else ""
    return _amount(found) + share


def _markdown(table: Table) -> str:
    lines = [table.header, *table.rows]
    header, *rows = [[cell.translate(_MARKDOWN_ESCAPES) for cell in line] for line in lines]
    body = _tabulated(header, rows, "pipe")
    return f"{body}\n\n{table.note.translate(_MARKDOWN_ESCAPES)}\n"


def _latex(table: Table) -> str:
    body = _tabulated(table.header, table.rows, "latex_booktabs").translate(_LATEX_ESCAPES)
    note = table.note.replace("±", "+-").replace("²", "2")
    return f"% Needs \\usepackage{{booktabs}}. {note}\n{body}\n"


def _tabulated(header: list[str], rows: Sequence[Sequence[str]], style: str) -> str:
    """The first column holds names, and the others figures that are already formatted."""
    return tabulate(rows, header, style, disable_numparse=True, stralign="right", colalign=["left"])
