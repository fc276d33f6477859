"""Checks the data before training, from its holders' summaries alone."""

from collections import Counter
from collections.abc import Iterator, Mapping

from task.common import SettingsError, suggestion
from task.common.names import list_few, value_key
from task.data.checks.columns import column_findings, encoding_findings, overview
from task.data.checks.findings import Checks as Checks
from task.data.checks.findings import Finding as Finding
from task.data.checks.findings import at_sites
from task.data.checks.leaks import split_findings, value_findings
from task.data.samples import ReadOptions
from task.data.spec import DataSpec
from task.data.summary import EVENT, FEWEST_TO_SCORE, Summary

MOST_COMPARED = 200
"""Among more clients than this, some always differ by chance."""


def check_data(
    spec: DataSpec,
    holders: Mapping[str, Summary],
    options: ReadOptions,
    sites: Mapping[str, Summary] | None = None,
) -> Checks:
    """Return the findings, or raise `DataError` if one stops the run.

    `sites` are compared in place of the `holders`, where one table holds several.
    """
    sites = sites or holders
    _check_accepted(spec, holders, options)
    findings = [*split_findings(holders, options), *value_findings(spec, holders)]
    if len(sites) > MOST_COMPARED:
        text = f"Clients are not checked against each other, as there are over {MOST_COMPARED}."
        checks = Checks(findings=[*findings, Finding(topic="skipped", text=text, level="note")])
    else:
        findings += [*_other_classes(holders, options), *column_findings(spec, sites)]
        findings += _rare_classes(spec, sites)
        checks = Checks(findings=findings, columns=overview(spec, sites))
    return checks.enforce(options.accepted_columns)


def check_against(spec: DataSpec, holders: Mapping[str, Summary], options: ReadOptions) -> None:
    """Raise `DataError` if data does not fit an encoding that was settled without it."""
    findings = [*value_findings(spec, holders), *encoding_findings(spec, holders)]
    Checks(findings=findings).enforce(options.accepted_columns)


def _check_accepted(spec: DataSpec, holders: Mapping[str, Summary], options: ReadOptions) -> None:
    known = {column.name for summary in holders.values() for column in summary.columns}
    known |= {
        _label_name(options),
        *options.ignore_columns,
        spec.target.name if spec.target else "",
    }
    for name in options.accepted_columns:
        if name not in known:
            hint = suggestion(name, known)
            raise SettingsError(f"accept-checks names {name!r}, which is no column.{hint}")


def _label_name(options: ReadOptions) -> str:
    return options.label_column or "label"


def _other_classes(holders: Mapping[str, Summary], options: ReadOptions) -> Iterator[Finding]:
    """Yield a stop if a holder has several classes, and seems to spell them in its own way."""
    classes = {
        site: frozenset(map(value_key, summary.classes))
        for site, summary in holders.items()
        if summary.objective == "classes" and len(summary.classes) > 1
    }
    counts = Counter(name for own in classes.values() for name in own)
    apart = [site for site, own in classes.items() if all(counts[name] == 1 for name in own)]
    apart = apart or _respelled(classes, holders)
    if apart and len(classes) > 1:
        odd, other = apart[-1], next(s for s in classes if classes[s] != classes[apart[-1]])
        text = (
            f"The classes are {list_few(holders[odd].classes)} at {odd}, but "
            f"{list_few(holders[other].classes)} at {other}. If these mean the same, merge them "
            "with label-map, or translate a table's with `values` under its [columns.NAME]."
        )
        yield Finding(topic="classes", column=_label_name(options), text=text, level="stop")


def _respelled(classes: Mapping[str, frozenset[str]], holders: Mapping[str, Summary]) -> list[str]:
    """Name the holders that have a common class in place of one that all the others have."""
    ways = Counter(classes.values()).most_common()
    if len(ways) != 2:
        return []
    (usual, count), (other, _) = ways
    is_shifted = {usual, other} == {frozenset("01"), frozenset("12")}
    if len(usual) != len(other) or not (count > 1 or is_shifted):
        return []
    return [
        site
        for site, own in classes.items()
        if (own - usual) & set(map(value_key, holders[site].scorable or ()))
    ]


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
        opening = f"Too rare to score, with under {FEWEST_TO_SCORE} held-out samples:"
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
