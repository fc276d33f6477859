"""A comparison's table, for a terminal and as CSV, Markdown and LaTeX."""

import csv
import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from novalayer.comparison.summary import Estimate, Line, Summary
from novalayer.launch.display import say
from novalayer.trained.predict import as_text
from task.common.names import list_few
from task.common.storage import write_atomically

_MEASURES = (
    *("accuracy", "global_accuracy", "difference", "worst_tenth", "better_than_alone"),
    *("rounds_to_target", "bytes", "bytes_up", "seconds"),
)
_NOTHING = "-"
_LATEX = str.maketrans(
    {c: f"\\{c}" for c in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$"}
)


@dataclass(frozen=True)
class Grid:
    """The table as text."""

    header: list[str]
    rows: list[list[str]]
    note: str


def grid_of(summary: Summary) -> Grid:
    lines, schedule = summary.lines, summary.schedule

    def percent(measure: str, *, margin: bool = False, sign: str = "") -> list[str]:
        return [_percent(line.estimate(measure), margin, sign) for line in lines]

    def scaled(measure: str, unit: float) -> list[str]:
        found = (line.estimate(measure) for line in lines)
        return [_rounded(each.mean / unit) if each else _NOTHING for each in found]

    targets = {line.target for line in lines if line.target is not None}
    target = f"{100 * min(targets):g}%" if len(targets) == 1 else "95% of baseline"
    columns = {
        "Algorithm": [line.cell.label for line in lines],
        "Seeds": [str(len(line.figures)) for line in lines],
        "Accuracy %": percent("accuracy", margin=True),
        f"vs {'first' if schedule.has_one_contestant else schedule.baseline}": percent(
            "difference", margin=True, sign="+"
        ),
        "Global %": percent("global_accuracy"),
        "Worst tenth %": percent("worst_tenth"),
        "Better than alone %": percent("better_than_alone"),
        f"Rounds to {target}": [
            _rounds(line) if line.target is not None else _NOTHING for line in lines
        ],
        "MB sent": scaled("bytes", 1e6),
        "Seconds": scaled("seconds", 1),
    }
    columns = {title: cells for title, cells in columns.items() if set(cells) != {_NOTHING}}
    note = (
        f"Means over seeds, of each client's own model on its {summary.held_out} samples after the "
        "last round. ± is a 95% confidence interval, and differences are paired by seed."
    )
    if not any(cell.contestant == "local" for cell in schedule.cells):
        note += " Add local to the algorithms to see who does better than alone."
    counted = (line.runs[seed] for line in lines for seed in line.figures)
    if partial := [run.path.name for run in counted if run.metrics[-1]["not_evaluated"]]:
        note += f" Some clients are missing from the last scores of {list_few(partial)}."
    return Grid(list(columns), [list(row) for row in zip(*columns.values(), strict=True)], note)


def show(summary: Summary) -> None:
    grid, console = grid_of(summary), Console()
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), pad_edge=False)
    for number, title in enumerate(grid.header):
        # Titles wrap, and figures never do.
        width = max(map(len, [*title.split(), *(row[number] for row in grid.rows)]))
        table.add_column(Text(title), justify="right" if number else "left", width=width)
    for row in grid.rows:
        table.add_row(*map(Text, row))
    console.width = max(console.width, sum((c.width or 0) + 2 for c in table.columns) + 2)
    console.print(table)
    say(grid.note)
    for name, problem in summary.problems.items():
        say(f"{name} does not count: {problem.splitlines()[0]}", warning=True)


def write_all(summary: Summary, folder: Path) -> None:
    grid = grid_of(summary)
    files = {
        "summary.md": _markdown(grid),
        "summary.tex": _latex(grid),
        "summary.csv": _csv(_summary_record(summary, line) for line in summary.lines),
        "runs.csv": _csv(
            {**_identity(summary, line), "seed": seed, "run": line.cell.run_name(seed)}
            | line.figures.get(seed, dict.fromkeys(_MEASURES))
            | {"problem": as_text(summary.problems.get(line.cell.run_name(seed), ""))}
            for line in summary.lines
            for seed in summary.schedule.seeds
        ),
    }
    for name, text in files.items():
        write_atomically(folder / name, text.encode())


def _percent(estimate: Estimate | None, with_margin: bool, sign: str) -> str:
    if estimate is None:
        return _NOTHING
    margin = (
        f" ± {100 * estimate.margin:.2f}" if with_margin and estimate.margin is not None else ""
    )
    return f"{100 * estimate.mean:{sign}.{2 if with_margin else 1}f}{margin}"


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or not value else f"{value:.3g}"


def _rounds(line: Line) -> str:
    """A mean over only the seeds that got there would flatter, so it says how many did."""
    found = line.estimate("rounds_to_target")
    if found is None:
        return "never" if line.figures else _NOTHING
    share = f" ({found.count} of {len(line.figures)})" if found.count < len(line.figures) else ""
    return _rounded(found.mean) + share


def _identity(summary: Summary, line: Line) -> dict[str, object]:
    cell = line.cell
    swept = {name: cell.swept.get(name) for other in summary.lines for name in other.cell.swept}
    algorithm = str(cell.settings.get("algorithm", "flayer")).rpartition(":")[2]
    return {"name": as_text(cell.contestant), "algorithm": algorithm, **swept}


def _summary_record(summary: Summary, line: Line) -> dict[str, object]:
    record = _identity(summary, line) | {"seeds": len(line.figures)}
    for measure in _MEASURES:
        found = line.estimate(measure)
        record |= {measure: found and found.mean, f"{measure}_ci95": found and found.margin}
    reached = line.estimate("rounds_to_target")
    return record | {
        "target_accuracy": line.target,
        "seeds_at_target": reached.count if reached else 0,
    }


def _csv(records: Iterable[Mapping[str, object]]) -> str:
    rows, text = list(records), io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _markdown(grid: Grid) -> str:
    rule = ["---", *["---:"] * (len(grid.header) - 1)]
    rows = (" | ".join(c.replace("|", "\\|") for c in r) for r in (grid.header, rule, *grid.rows))
    return "".join(f"| {row} |\n" for row in rows) + f"\n{grid.note}\n"


def _latex(grid: Grid) -> str:
    head, *rows = (
        " & ".join(cell.translate(_LATEX) for cell in row) + r" \\"
        for row in (grid.header, *grid.rows)
    )
    lines = [
        f"% Needs \\usepackage{{booktabs}}. {grid.note.replace('±', '+-')}",
        f"\\begin{{tabular}}{{l{'r' * (len(grid.header) - 1)}}}",
        *(r"\toprule", head, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"),
    ]
    return "\n".join(lines) + "\n"
