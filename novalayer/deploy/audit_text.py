"""The audit log and a site's summary, for a person to read."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from novalayer.deploy.audit import Entry
from novalayer.deploy.wording import in_units
from strategies.protocol import messages
from strategies.protocol.wire import MASKED_VECTOR
from task.common import list_few

_ASKED = {
    messages.DESCRIBE: "describe the data",
    messages.JOIN: "join",
    messages.TRAIN: "train",
    messages.UPLOAD: "upload",
    messages.EVALUATE: "score",
}
_SUMMED = {
    "updates": "its update",
    "warm-up": "its statistics for the algorithm's start",
    "scores": "its metric states and histograms",
    "test-scores": "its metric states and histograms",
}
_WIDTH = 100


def audit_lines(entries: Iterable[Entry], *, full: bool) -> Iterator[str]:
    """With `full`, every word and number that left outside the tensors is shown."""
    for _, group in groupby(entries, lambda entry: entry.flower_run):
        run = list(group)
        last = next((entry for entry in reversed(run) if entry.run), run[-1])
        model = last.task.get("model", "no model")
        algorithm = last.settings.get("algorithm")
        title = f"Run {last.run}: {algorithm} with {model}, {_protection(last)}"
        yield title if last.run else f"A run with {model}"
        if full:
            given = {"settings": last.settings, "task": last.task, "policy": last.policy}
            yield from outline(given, indent=2)
        for entry in run:
            asked = _ASKED.get(entry.asked, entry.asked)
            sums_scores = (entry.sum_of or "").endswith("scores")
            if entry.sum_of or (entry.header or {}).get("answer"):
                asked = "secure sum of scores" if sums_scores else "secure sum"
            # Scores travel under the number of the round after theirs.
            has_round = entry.round and not sums_scores and asked != "score"
            when = f", round {entry.round}" if has_round else ""
            yield f"  {entry.time:%Y-%m-%d %H:%M:%S} UTC  {asked}{when}: {_outcome(entry)}"
            if full:
                yield from outline({**(entry.header or {}), "tensors": entry.tensors}, indent=6)
        sent = sum(entry.bytes_up for entry in run if entry.delivered)
        headers = sum(entry.header_bytes for entry in run)
        total = (
            f"  In all: {sent:,} bytes of updates, and {headers:,} bytes of statistics and text."
        )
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


def _protection(entry: Entry) -> str:
    """Say what the run as a whole asked for."""
    is_summed = entry.settings.get("combine") == "secure-sum"
    dp = f", and DP with ε {entry.settings['dp-epsilon']:g}" if _has_dp(entry) else ""
    return ("updates in secure sums" if is_summed else "updates in no secure sum") + dp


def _has_dp(entry: Entry) -> bool:
    epsilon = entry.settings.get("dp-epsilon")
    return isinstance(epsilon, int | float) and epsilon > 0


def _outcome(entry: Entry) -> str:
    if entry.refusal is not None:
        return f"REFUSED: {entry.refusal}"
    if entry.header is None:
        return "nothing left, since the server had stopped waiting"
    readable = ", ".join(_readable(entry, entry.header))
    parts = [_tensors(entry), _keys(entry.header), readable and f"in the clear: {readable}"]
    told = "; ".join(filter(None, parts)) or "only an acknowledgement"
    return f"sent {told}" + " (not confirmed)" * (not entry.delivered)


def _tensors(entry: Entry) -> str:
    if not entry.tensors:
        return ""
    size = f"{in_units(entry.bytes_up)}, SHA-256 {entry.sha256[:12]}"
    noise = " with DP noise" * _has_dp(entry)
    if all(name.startswith(f"{MASKED_VECTOR}/") for name in entry.tensors):
        sites = f" of {entry.sum_sites} sites" if entry.sum_sites else ""
        summed = _SUMMED.get(entry.sum_of or "", "a vector")
        return f"{summed}{noise}, masked for a secure sum{sites} ({size})"
    return f"its update{noise}, in no secure sum ({len(entry.tensors)} tensors, {size})"


def _readable(entry: Entry, header: dict[str, Any]) -> Iterator[str]:
    """Name each statistic in the header, which the server reads as this site's own."""
    if summary := header.get("summary"):
        columns = [column["name"] for column in summary["columns"]]
        yield f"a summary of {list_few(columns) or 'the data'}"
    if "samples" in header:
        yield "its sample counts and device"
    training, scores = header.get("training") or {}, header.get("scores") or {}
    others = [*training.get("scalars", ()), *training.get("details", ())]
    own = [scores.get(model) for model in ("of_global", "of_personal", "of_baseline")]
    # Logs from before metric states were summed have them inside the scores.
    is_within = (entry.policy or {}).get("share-histograms") and any(
        "tally" in score for score in own if score
    )
    yield from (
        words
        for words, has_left in {
            "a checksum of its data": header.get("checksum"),
            "its label counts": header.get("label_counts"),
            "its samples and steps": training,
            "its training loss": training.get("loss") is not None,
            f"the algorithm's {' and '.join(others)}": others,
            "its number of held-out samples": scores.get("samples") and not any(own),
            "its own scores": any(own),
            "its histograms": scores.get("state") or is_within,
        }.items()
        if has_left
    )
    if header.get("epsilon") is not None:
        yield f"the ε spent ({header['epsilon']:.3f})"


def _keys(header: dict[str, Any]) -> str:
    """Describe its part in a secure sum's protocol, which holds nothing of its data."""
    answer = header.get("answer") or {}
    if offers := header.get("offers"):
        return f"public keys for a secure sum of {' and '.join(offers)}"
    if answer.get("sealed"):
        return "shares of its keys, each encrypted for another site"
    if answer.get("signature"):
        return "its signature on who is in the sum"
    return "the shares that unmask the total" if answer.get("shares") else ""
