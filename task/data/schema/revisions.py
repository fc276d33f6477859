"""The rules for reading and splitting data that differ between releases.

A run records the revision that it began with and keeps its rules, so that it resumes on the same
samples and the same split after an upgrade. A change that would alter either needs a new revision,
and a field here that keeps the earlier behaviour for earlier runs.
"""

from dataclasses import dataclass

REVISION = 2
"""The revision that new runs use."""


@dataclass(frozen=True)
class Rules:
    """What a revision does. The defaults are those of `REVISION`."""

    guesses_encoding: bool = False
    """Guess a text file's encoding, and ignore the setting `encoding`."""
    finds_statistical_files: bool = True
    """Take the SPSS, Stata and SAS files in a folder for data."""
    checks_header: bool = True
    """Refuse a table whose header looks like a row of data."""
    drops_summary_rows: bool = True
    """Leave out a table's rows of totals and its footer."""
    detects_amounts: bool = True
    """Choose regression for labels that recur but look measured, and not only for unique ones."""
    checks_image_folders: bool = True
    """Refuse images whose folders are not their classes."""
    finds_groups: bool = True
    """Look for the samples of one person when `group-column` names no column."""
    finds_copies: bool = True
    """Keep identical samples on one side of the split."""
    ranks_survival_times: bool = False
    """Store each survival time's rank within its file, in place of the time."""
    checks_data: bool = True
    """Run the data checks, which can stop a run."""
    keeps_shared_groups_together: bool = True
    """Put a group that several clients of one table share on the same side at all of them."""
    splits_own_data_evenly: bool = True
    """Default to `partition = iid` for a user's data, and to fewer clients if groups are few."""
    has_tuned_rates: bool = True
    """Default to each algorithm's own rate on a named data set, and not to the model's."""


_CURRENT = Rules()
_REVISION_1 = Rules(
    guesses_encoding=True,
    finds_statistical_files=False,
    checks_header=False,
    drops_summary_rows=False,
    detects_amounts=False,
    checks_image_folders=False,
    finds_groups=False,
    finds_copies=False,
    ranks_survival_times=True,
    checks_data=False,
    keeps_shared_groups_together=False,
    splits_own_data_evenly=False,
    has_tuned_rates=False,
)


def rules_of(revision: int) -> Rules:
    """Return the rules that a run of this revision follows.

    >>> rules_of(1).finds_groups, rules_of(REVISION).finds_groups
    (False, True)
    """
    return _REVISION_1 if revision == 1 else _CURRENT
