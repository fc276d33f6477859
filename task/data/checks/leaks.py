"""Words what the holders found that would make held-out scores better than the truth."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from task.data.checks.findings import Finding, at_sites
from task.data.spec import DataSpec
from task.data.summary import Summary


def leak_findings(spec: DataSpec, holders: Mapping[str, Summary]) -> Iterator[Finding]:
    recurs, gives_label = defaultdict(list), defaultdict(list)
    used = {column.name for column in spec.columns}
    for holder, summary in holders.items():
        for column in summary.columns:
            if column.recurs:
                recurs[column.name].append(holder)
            if column.gives_label and column.name in used:
                gives_label[column.name].append(holder)
    for name, where in recurs.items():
        text = (
            f"The same {name} is in training rows and in held-out rows{at_sites(where, holders)}, "
            f'so the scores may be far too good. Set group-column to "{name}".'
        )
        yield Finding(topic="recurring identifier", column=name, text=text)
    copies = {holder: s.duplicates for holder, s in holders.items() if s.duplicates}
    if copies:
        share = f"{'Up to ' * (len(copies) > 1)}{max(copies.values()):.0%}"
        text = (
            f"{share} of the held-out rows{at_sites(copies, holders)} are duplicates of training "
            "rows, so the scores are too good. Delete the copies, or set group-column."
        )
        yield Finding(topic="duplicates", text=text)
    for name, where in gives_label.items():
        text = (
            f"{name} alone gives the label away{at_sites(where, holders)}. If it is not known at "
            "the time of a prediction, list it in ignore-columns."
        )
        yield Finding(topic="gives the label", column=name, text=text)
