"""Writes a new site's policy, and edits `site.toml` without disturbing its operator's text."""

import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import tomlkit

from novalayer.deploy.kit import SiteKit
from task.common import write_atomically

Columns = Mapping[str, str | None]
"""A table's columns, each with the reason why it stays at the site, or `None` if it may leave."""

_TABLE = """
# No run can change the policy. An edit applies from the next message.
[policy]
approved = []  # `novalayer deploy approve` adds to this.
fewest-samples = 5  # The fewest people behind any statistic or category that leaves.
require-secure-sum = {requires_sum}  # Its updates leave only in a sum with other sites'.
fewest-sites = 2  # In such a sum, with this one.
# require-secure-scores = true  # Keeps its own scores to itself too.
# dp-budget = 8  # Requires DP, and limits the ε of all runs together.
# max-memory-gb = 8
# max-disk-gb = 50
# max-minutes = 60  # For one message.
"""
_ANY_COLUMN = """\
# allowed-columns = ["age", "diagnosis"]  # For a table, with its label.
"""


def policy_table(columns: Columns | None, *, requires_sum: bool = True) -> str:
    """Return the text of a new policy. It lists the `columns` that may leave, if there are any."""
    table = _TABLE.format(requires_sum=str(requires_sum).lower())
    if columns is None:
        return table + _ANY_COLUMN
    lines = ["allowed-columns = [  # A run learns nothing of the others."]
    for name, reason in columns.items():
        quoted = tomlkit.string(name).as_string()
        lines.append(f"    # {quoted},  # Stays here: {reason}." if reason else f"    {quoted},")
    return table + "\n".join([*lines, "]\n"])


@contextmanager
def editing_site_file(kit: SiteKit, appended: str = "") -> Iterator[Any]:
    """Yield the file as a TOML document, and then write it back in one step."""
    text = kit.file.read_text(encoding="utf-8-sig").rstrip("\n")
    document = tomlkit.parse(f"{text}\n{appended}")
    yield document
    mode = stat.S_IMODE(kit.file.stat().st_mode)
    write_atomically(kit.file, tomlkit.dumps(document).encode(), mode=mode)


@contextmanager
def editing_policy(kit: SiteKit) -> Iterator[Any]:
    kit.require_policy()
    with editing_site_file(kit) as document:
        yield document["policy"]
