"""Turns the groups, copies, missing-value codes and leaks in the summaries into findings."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from task.data.checks.findings import Finding, at_sites
from task.data.samples import ReadOptions
from task.data.spec import DataSpec
from task.data.summary import Summary


def split_findings(holders: Mapping[str, Summary], options: ReadOptions) -> Iterator[Finding]:
    """Say what the split kept together by itself, or what it was told not to."""
    grouped = defaultdict(list)
    for holder, summary in holders.items():
        if summary.people_by and not options.group_column:
            grouped[summary.people_by].append(holder)
    for name, where in grouped.items():
        place = at_sites(where, holders)
        if options.splits_by_row:
            text = (
                f"Values of {name} recur{place}, and group-column is none. If they stand for "
                "people, the scores are too good."
            )
            yield Finding(topic="groups", text=text)
        else:
            text = (
                f"Samples are grouped by {name}{place}, because it recurs: each group stays on one "
                "side of the split. group-column names another column, or none."
            )
            yield Finding(topic="groups", text=text, level="note")
    if copied := [holder for holder, summary in holders.items() if summary.has_copies]:
        place = at_sites(copied, holders)
        text = f"Some samples{place} are identical. The copies stay on one side of the split."
        yield Finding(topic="copies", text=text, level="note")


def value_findings(spec: DataSpec, holders: Mapping[str, Summary]) -> Iterator[Finding]:
    """Yield the columns with a code for missing, and those that give the label away."""
    codes: dict[str, dict[str, tuple[float, ...]]] = defaultdict(dict)
    gives_label = defaultdict(list)
    used = {column.name for column in spec.columns}
    for holder, summary in holders.items():
        inputs = [column for column in summary.columns if column.name in used]
        for column in (*inputs, *filter(None, [summary.target])):
            if column.codes:
                codes[column.name][holder] = column.codes
            if column.gives_label:
                gives_label[column.name].append(holder)
    for name, found in codes.items():
        values = [f"{code:.12g}" for code in sorted(set().union(*found.values()))]
        pairs = ",".join(f"{name}={value}" for value in values)
        remedy = f"add {pairs} to missing-values" if name in used else "delete those rows"
        text = (
            f"{name} has {' and '.join(values)}{at_sites(found, holders)}, far outside its other "
            f"values. If that stands for a missing value, {remedy}."
        )
        yield Finding(topic="missing code", column=name, text=text, level="stop")
    for name, where in gives_label.items():
        text = (
            f"{name} alone gives the label away{at_sites(where, holders)}. If it is not known at "
            "the time of a prediction, list it in ignore-columns."
        )
        yield Finding(topic="gives the label", column=name, text=text, level="stop")
