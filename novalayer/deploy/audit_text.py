"""The audit log and a site's summary, for a person to read."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from novalayer.deploy.audit import Entry
from novalayer.deploy.wording import in_units
from strategies.protocol import messages
from task.common import list_few

_ASKED = {
    messages.DESCRIBE: "describe the data",
    messages.JOIN: "join",
    messages.TRAIN: "train",
    messages.UPLOAD: "upload",
    messages.EVALUATE: "score",
}
_WIDTH = 100


def audit_lines(entries: Iterable[Entry], *, full: bool) -> Iterator[str]:
    """With `full`, every word and number that left outside the tensors is shown."""
    for _, group in groupby(entries, lambda entry: entry.flower_run):
        run = list(group)
        last = next((entry for entry in reversed(run) if entry.run), run[-1])
        model = last.task.get("model", "no model")
        algorithm = last.settings.get("algorithm")
        title = f"Run {last.run}: {algorithm} with {model}" if last.run else f"A run with {model}"
        yield title
        if full:
            given = {"settings": last.settings, "task": last.task, "policy": last.policy}
            yield from outline(given, indent=2)
        for entry in run:
            asked = _ASKED.get(entry.asked, entry.asked)
            when = f", round {entry.round}" if entry.round and asked != "score" else ""
            yield f"  {entry.time:%Y-%m-%d %H:%M:%S} UTC  {asked}{when}: {_outcome(entry)}"
            if full:
                yield from outline({**(entry.header or {}), "tensors": entry.tensors}, indent=6)
        sent = sum(entry.bytes_up for entry in run if entry.delivered)
        headers = sum(entry.header_bytes for entry in run)
        total = f"  In all: {sent:,} bytes of updates, and {headers:,} bytes of figures and text."
        unsure = sum(entry.bytes_up for entry in run if not entry.delivered)
        yield total + f" Another {unsure:,} bytes may have left." * bool(unsure)


def outline(value: dict[str, Any], indent: int) -> Iterator[str]:
    """Yield all of `value`, with each part on one line if it fits."""
    for name, part in value.items():
        line = f"{' ' * indent}{name}: {_flat(part)}"
        is_listing = isinstance(part, list) and any(isinstance(item, dict) for item in part)
        if len(line) > _WIDTH and (isinstance(part, dict) or is_listing):
            yield f"{' ' * indent}{name}:"
            if is_listing:
                yield from (f"{' ' * indent}  - {_flat(item)}" for item in part)
            else:
                yield from outline(part, indent + 2)
        else:
            yield line


def _flat(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _outcome(entry: Entry) -> str:
    if entry.refusal is not None:
        return f"REFUSED: {entry.refusal}"
    if entry.header is None:
        return "nothing left, since the server had stopped waiting"
    header, parts = entry.header, []
    if summary := header.get("summary"):
        columns = [column["name"] for column in summary["columns"]]
        parts.append(f"a summary of {list_few(columns) or 'the data'}")
    if "samples" in header:
        parts.append("its sample counts, device and checksum")
    for field, words in (
        ("label_counts", "its label counts"),
        ("scores", "scores"),
        ("training", "its training loss and steps"),
    ):
        parts += [words] if header.get(field) else []
    if entry.tensors:
        size = in_units(entry.bytes_up)
        parts.append(f"{len(entry.tensors)} tensors ({size}, SHA-256 {entry.sha256[:12]})")
    return f"sent {'; '.join(parts) or 'no figure'}" + " (not confirmed)" * (not entry.delivered)
