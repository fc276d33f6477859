"""A comparison's table, for a terminal and as CSV, Markdown and LaTeX."""

import csv
import io
import itertools
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tabulate import SEPARATING_LINE, tabulate

from novalayer.comparison.summary import Estimate, Line, Summary
from novalayer.launch.display import one_line, printable, say
from novalayer.trained.predict import as_text
from task.common import list_few, write_atomically

_MEASURES = (
    *("accuracy", "global_accuracy", "difference", "worst_tenth", "better_than_alone"),
    *("rounds_to_target", "bytes", "bytes_up", "seconds"),
)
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
    lines = summary.lines
    baseline = "first" if summary.schedule.has_one_contestant else summary.schedule.baseline
    targets = {line.target for line in lines if line.target is not None}
    target = f"{100 * min(targets):g}%" if len(targets) == 1 else "95% of baseline"
    columns = {
        "Algorithm": [one_line(line.cell.label) for line in lines],
        "Seeds": [str(len(line.figures)) for line in lines],
        "Accuracy %": [_interval(line.estimate("accuracy")) for line in lines],
        f"vs {one_line(baseline)}": [
            _interval(line.estimate("difference"), sign="+") for line in lines
        ],
        "Global %": [_percent(line.estimate("global_accuracy")) for line in lines],
        "Worst tenth %": [_percent(line.estimate("worst_tenth")) for line in lines],
        "Better than alone %": [_percent(line.estimate("better_than_alone")) for line in lines],
        f"Rounds to {target}": [_rounds(line) for line in lines],
        "MB sent": [_amount(line.estimate("bytes"), unit=1e6) for line in lines],
        "Seconds": [_amount(line.estimate("seconds")) for line in lines],
    }
    columns = {title: cells for title, cells in columns.items() if set(cells) != {_NOTHING}}
    note = (
        f"Means over seeds, of each client's own model on its {summary.held_out} samples after the "
        "last round. ± is a 95% confidence interval, and differences are paired by seed."
    )
    if not any(line.cell.contestant == "local" for line in lines):
        note += " Add local to the algorithms to see who does better than alone."
    counted = [line.runs[seed] for line in lines for seed in line.figures]
    partial = [run.path.name for run in counted if run.metrics[-1]["not_evaluated"]]
    if partial:
        note += f" Some clients are missing from the last scores of {one_line(list_few(partial))}."
    return Table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)], note)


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
    _write_csv(folder / "summary.csv", [_line_record(summary, line) for line in summary.lines])
    jobs = itertools.product(summary.lines, summary.schedule.seeds)
    _write_csv(folder / "runs.csv", [_run_record(summary, line, seed) for line, seed in jobs])


def _interval(estimate: Estimate | None, sign: str = "") -> str:
    if estimate is None:
        return _NOTHING
    margin = "" if estimate.margin is None else f" ± {100 * estimate.margin:.2f}"
    return f"{100 * estimate.mean:{sign}.2f}{margin}"


def _percent(estimate: Estimate | None) -> str:
    return f"{100 * estimate.mean:.1f}" if estimate else _NOTHING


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


def _identity(summary: Summary, line: Line) -> dict[str, object]:
    cell = line.cell
    swept = {name: cell.swept.get(name) for other in summary.lines for name in other.cell.swept}
    algorithm = str(cell.settings.get("algorithm", "flayer")).rpartition(":")[2]
    return {"name": cell.contestant, "algorithm": algorithm, **swept}


def _line_record(summary: Summary, line: Line) -> dict[str, object]:
    record = _identity(summary, line) | {"seeds": len(line.figures)}
    for measure in _MEASURES:
        found = line.estimate(measure)
        record |= {measure: found and found.mean, f"{measure}_ci95": found and found.margin}
    reached = line.estimate("rounds_to_target")
    record["target_accuracy"] = line.target
    record["seeds_at_target"] = reached.count if reached else 0
    return record


def _run_record(summary: Summary, line: Line, seed: int) -> dict[str, object]:
    name = line.cell.run_name(seed)
    record = _identity(summary, line) | {"seed": seed, "run": name}
    record |= line.figures.get(seed, dict.fromkeys(_MEASURES))
    return record | {"problem": summary.problems.get(name, "")}


def _write_csv(path: Path, records: list[dict[str, object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in [list(records[0]), *(record.values() for record in records)]:
        writer.writerow(as_text(printable(cell)) if isinstance(cell, str) else cell for cell in row)
    write_atomically(path, text.getvalue().encode())


def _markdown(table: Table) -> str:
    lines = [table.header, *table.rows]
    header, *rows = [[cell.translate(_MARKDOWN_ESCAPES) for cell in line] for line in lines]
    body = _tabulated(header, rows, "pipe")
    return f"{body}\n\n{table.note.translate(_MARKDOWN_ESCAPES)}\n"


def _latex(table: Table) -> str:
    body = _tabulated(table.header, table.rows, "latex_booktabs").translate(_LATEX_ESCAPES)
    return f"% Needs \\usepackage{{booktabs}}. {table.note.replace('±', '+-')}\n{body}\n"


def _tabulated(header: list[str], rows: Sequence[Sequence[str]], style: str) -> str:
    """The first column holds names, and the others figures that are already formatted."""
    return tabulate(rows, header, style, disable_numparse=True, stralign="right", colalign=["left"])
