"""What the checks found, as `checks.json` holds it."""

from collections.abc import Collection
from typing import Literal

from pydantic import BaseModel

from task.common import DataError, list_few, log

_MOST_PRINTED = 10


class Finding(BaseModel):
    topic: str
    text: str
    column: str | None = None
    brief: str | None = None
    """Printed in place of a `text` that can be long."""
    level: Literal["stop", "warning", "note", "detail"] = "warning"
    """A stop ends the run, unless its column is accepted. A detail is only in the report."""


class Cell(BaseModel):
    """One column at one site."""

    missing: float | None
    """`None` if the site lacks the column."""
    content: str = ""


class Checks(BaseModel):
    findings: list[Finding] = []
    columns: dict[str, dict[str, Cell]] = {}
    """By column, and then by site."""

    def enforce(self, accepted: Collection[str]) -> "Checks":
        """Raise `DataError` for the stops. Those in the `accepted` columns become notes."""
        stops = [f for f in self.findings if f.level == "stop" and f.column not in accepted]
        if stops:
            names = dict.fromkeys(str(finding.column) for finding in stops)
            listed = ",".join(f'"{name}"' if "," in name else name for name in names)
            lines = [f"- {finding.text}" for finding in stops[:_MOST_PRINTED]]
            lines += [f"- And {len(stops) - _MOST_PRINTED} more."] * (len(stops) > _MOST_PRINTED)
            closing = f"If the data is right as it is, add to accept-checks: {listed}"
            raise DataError(
                "\n".join(["The data would give a wrong result:", *lines, closing]),
                public="its data fails a check, and the site's log says what to change",
            )
        findings = [
            f.model_copy(update={"level": "note", "text": f"Accepted: {f.text}"})
            if f.level == "stop"
            else f
            for f in self.findings
        ]
        return self.model_copy(update={"findings": findings})

    def show(self, *, whole: bool = False) -> None:
        """Log the findings, with the warnings last, where they are seen."""
        for finding in self.findings:
            if finding.level == "note" or (whole and finding.level == "detail"):
                log.info("%s", finding.text if whole else finding.brief or finding.text)
        warnings = [finding for finding in self.findings if finding.level == "warning"]
        for finding in warnings if whole else warnings[:_MOST_PRINTED]:
            log.warning("%s", finding.text if whole else finding.brief or finding.text)
        if not whole and len(warnings) > _MOST_PRINTED:
            log.warning("The report has %d more such warnings.", len(warnings) - _MOST_PRINTED)


def at_sites(some: Collection[str], everyone: Collection[str], most: int = 8) -> str:
    """Say where, unless there is only one place."""
    if len(everyone) == 1:
        return ""
    return " at every site" if len(some) == len(everyone) else f" at {list_few(some, most)}"


def percent(share: float) -> str:
    """A summary rounds a share of very few rows to 0 or 1, and any other to 1% at least."""
    if share == 1:
        return "all or nearly all"
    return "≤1%" if share <= 0.01 else f"{share:.0%}"
