"""Builds a holder's summary of its data, within its limits on the people behind each item."""

from collections import Counter

import numpy as np

from task.common import DataError, Tensor, list_few
from task.common.names import value_key
from task.data.samples import ReadOptions, Samples, numbered
from task.data.spec import DataSpec
from task.data.summary import FEWEST_TO_SCORE, Summary


def summary_of(samples: Samples, train: Tensor, test: Tensor, options: ReadOptions) -> Summary:
    summary = samples.summarise(train, test)
    if summary.kind == "prepared":
        return summary
    withheld = _withheld(samples, options)
    changes = {
        "classes": tuple(name for name in summary.classes if name not in withheld),
        "people_by": summary.people_by or _people_by(samples, options),
        "has_copies": samples.copies is not None and _copied(samples) >= options.fewest_rows,
        **held_out_facts(samples, summary, train, test, options),
    }
    return summary.model_copy(update=changes)


def held_out_facts(
    samples: Samples, summary: Summary, train: Tensor, test: Tensor, options: ReadOptions
) -> dict[str, object]:
    """Return the `rows` and the `scorable` of a `Summary`."""
    held_out, trained = _class_people(samples, test), _class_people(samples, train)
    fewest = max(FEWEST_TO_SCORE, options.fewest_rows, options.fewest_class_rows)
    # A class with a quarter of an even share is not rare, however small the site.
    classes = len(trained) if summary.objective == "classes" else 2
    people = samples.count_people(train)
    usual = max(people / (4 * max(classes, 2)), fewest)
    scorable = tuple(n for n, count in held_out.items() if count >= fewest or trained[n] >= usual)
    return {
        "rows": len(train) if people >= options.fewest_rows else 0,
        "scorable": scorable if held_out and len(test) else None,
    }


def check_withheld_classes(samples: Samples, spec: DataSpec, options: ReadOptions) -> None:
    """Refuse a class that the model lacks because it was too rare to name, without naming it."""
    known = set(map(value_key, spec.classes))
    lacking = [name for name in _withheld(samples, options) if value_key(name) not in known]
    if lacking and known:
        rule = (
            f"fewer than {options.fewest_class_rows} people, which its policy does not let it name"
        )
        raise DataError(
            f"No other site has the classes {list_few(lacking)}, and this one has {rule}. "
            "Delete those rows, or merge the classes with label-map.",
            public=f"it has a class of {rule}",
        )


def _people_by(samples: Samples, options: ReadOptions) -> str:
    return "" if samples.groups is None else samples.group_name or options.group_column or ""


def _copied(samples: Samples) -> int:
    """Count the samples of which there are several."""
    assert samples.copies is not None
    return int(np.count_nonzero(np.bincount(numbered(samples.copies)) > 1))


def _class_people(samples: Samples, rows: Tensor) -> dict[str, int]:
    """Count the people who have a sample of each class or label, or an event."""
    counts = samples.class_counts(rows)
    if samples.people is None or not counts or not len(rows):
        return counts
    people, labels = numbered(samples.people[rows]), samples.labels
    if counts.keys() <= set(labels.names):
        _, firsts = np.unique(people * len(labels.names) + labels.codes[rows], return_index=True)
        return samples.class_counts(rows[firsts])
    each = np.split(rows[people.argsort()], np.bincount(people).cumsum()[:-1])
    found = Counter(name for own in each for name, n in samples.class_counts(own).items() if n)
    return {name: found[name] for name in counts}


def _withheld(samples: Samples, options: ReadOptions) -> set[str]:
    if options.fewest_class_rows == 1:
        return set()
    counts = _class_people(samples, np.arange(len(samples.labels.codes)))
    return {name for name, count in counts.items() if count < options.fewest_class_rows}
