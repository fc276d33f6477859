"""Writes `report.html` from what a run directory holds, finished or not."""

from collections import Counter
from datetime import timedelta

import jinja2

from novalayer.report.figures import draw_all
from novalayer.report.template import PAGE
from server_app.run_directory import RunDirectory
from task.storage import write_atomically


def write_report(directory: RunDirectory) -> None:
    rows, info, settings = (
        directory.rows(),
        directory.info(),
        directory.portable(directory.config()),
    )
    scored = next((row for row in reversed(rows) if row["evaluated"]), None)
    dropped = Counter(reason for row in rows for reason in row["dropped"].values())
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(
        PAGE
    )
    page = template.render(
        name=directory.path.name,
        settings=settings,
        info=info,
        rows=rows,
        scored=scored,
        skipped=sum(bool(row["skipped"]) for row in rows),
        dropped=dropped.most_common(20),
        duration=timedelta(seconds=round(sum(row["seconds"] for row in rows))),
        figures=draw_all(rows, info.clients, info.spec.classes if info.spec else ()),
    )
    write_atomically(directory.report, page.encode())
