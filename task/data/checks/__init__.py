"""Checks the data before training, from its holders' summaries alone."""

from collections.abc import Iterator, Mapping

from task.common.names import value_key
from task.data.checks import leaks
from task.data.checks.columns import column_findings, overview
from task.data.checks.findings import Checks as Checks
from task.data.checks.findings import Finding as Finding
from task.data.checks.findings import at_sites
from task.data.spec import DataSpec
from task.data.summary import EVENT, FEWEST_TO_SCORE, Summary

MOST_COMPARED = 200
"""Among more clients than this, some always differ by chance."""


def check_data(
    spec: DataSpec, holders: Mapping[str, Summary], sites: Mapping[str, Summary] | None = None
) -> Checks:
    """`sites` are compared in place of the `holders`, where one table holds several."""
    sites = sites or holders
    findings = [*leaks.leak_findings(spec, holders)]
    if len(sites) > MOST_COMPARED:
        text = f"Clients are not checked against each other, as there are over {MOST_COMPARED}."
        return Checks(findings=[*findings, Finding(topic="skipped", text=text, level="note")])
    findings += [*column_findings(spec, sites), *_rare_classes(spec, sites)]
    return Checks(findings=findings, columns=overview(spec, sites))


def _rare_classes(spec: DataSpec, sites: Mapping[str, Summary]) -> Iterator[Finding]:
    scorable = {
        site: set(map(value_key, summary.scorable))
        for site, summary in sites.items()
        if summary.scorable is not None
    }
    names = (EVENT,) if spec.objective == "survival" else spec.classes
    rare = {n: [site for site in scorable if value_key(n) not in scorable[site]] for n in names}
    places = {name: where for name, where in rare.items() if where}
    if places:
        opening = f"Too rare to score, with under {FEWEST_TO_SCORE} held-out rows:"
        whole, brief = (
            [f"“{name}”{at_sites(where, sites, most)}" for name, where in places.items()]
            for most in (len(sites), 3)
        )
        more = f"; and {len(brief) - 3} more classes"
        yield Finding(
            topic="rare class",
            text=f"{opening} {'; '.join(whole)}.",
            brief=f"{opening} {'; '.join(brief[:3])}{more * (len(brief) > 3)}.",
        )
