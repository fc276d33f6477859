"""A site's record of what it was asked and what left. It is written before anything leaves."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from flwr.app import Message, RecordDict
from pydantic import BaseModel, ValidationError

from client_app.policy import Policy
from strategies.protocol import wire
from strategies.protocol.messages import Instruction, QueryError, Report, plain_text
from strategies.protocol.reasons import BadMessageError
from task.common import log
from task.common.storage import writing

_LASTING = ("settings", "task", "policy", "tensors")
"""Written only when they change. `read_audit` fills them in."""


class Entry(BaseModel):
    """One message and its reply."""

    time: datetime
    message: str
    asked: str
    """The message's type."""
    flower_run: int
    run: str | None = None
    """The run's id. The first question, for the data's summary, has none."""
    round: int | None = None
    sum_of: str | None = None
    """In a step of a secure sum, what is summed."""
    sum_sites: int | None = None
    """With a masked vector, the sites whose masks it bears, this one included."""
    settings: dict[str, Any] = {}
    task: dict[str, Any] = {}
    policy: dict[str, Any] | None = None
    bytes_down: int = 0
    refusal: str | None = None
    """The whole of an error reply."""
    header: dict[str, Any] | None = None
    """All that left besides the tensors."""
    header_bytes: int = 0
    tensors: dict[str, str] = {}
    """The type and shape of each tensor that left."""
    bytes_up: int = 0
    """The tensors and an algorithm's scalars, as the server counts them."""
    sha256: str = ""
    """Of the header and the tensors."""
    delivered: bool = False
    """Whether the server has taken the reply in time. If not, all or a part may still have left."""


class AuditLog:
    """A file for each month, which only grows."""

    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / "audit"
        self._path: Path | None = None
        self._known: dict[str, Any] = {}
        self._asked: dict[str, Any] = {}

    def record(self, message: Message, reply: Message | None, policy: Policy | None) -> None:
        """There is no `reply` if the run ended during the work."""
        self._asked = _asked(message)
        self._asked["policy"] = policy and policy.model_dump(mode="json", by_alias=True)
        self.record_instead(reply)

    def record_instead(self, reply: Message | None) -> None:
        """Record another reply to the last message."""
        entry = Entry(time=datetime.now(UTC), **self._asked, **(_left(reply) if reply else {}))
        self._append(entry.model_dump(mode="json", exclude={"delivered"}), entry.time)

    def confirm(self) -> None:
        """Record that the server has taken the last reply."""
        self._append({"delivered": self._asked["message"]}, datetime.now(UTC))

    def _append(self, line: dict[str, Any], time: datetime) -> None:
        path = self._folder / f"{time:%Y-%m}.jsonl"
        is_first = path != self._path
        self._path = None  # A write that fails makes the next a first.
        known = {} if is_first else self._known
        news = {name: value for name, value in line.items() if known.get(name, ...) != value}
        with writing(path):
            self._folder.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                if is_first and file.tell():
                    file.write(b"\n")  # A kill may have left half a line.
                file.write(json.dumps(news).encode() + b"\n")
                if "time" in line:
                    file.flush()
                    os.fsync(file.fileno())
        self._path = path
        self._known = known | {name: line[name] for name in _LASTING if name in line}


def read_audit(state_dir: Path) -> Iterator[Entry]:
    """Yield the entries, the oldest first."""
    last: Entry | None = None
    for path in sorted(state_dir.glob("audit/*.jsonl")):
        known: dict[str, Any] = {}
        with path.open("rb") as file:
            for number, text in enumerate(file, 1):
                try:
                    line = dict(json.loads(text)) if text.strip() else {}
                    entry = Entry.model_validate(known | line) if "time" in line else None
                except (ValueError, TypeError):
                    log.warning("%s: line %d is damaged, and is left out.", path, number)
                    continue
                if entry:
                    yield from [last] if last else []
                    last, known = entry, {name: getattr(entry, name) for name in _LASTING}
                elif last and line.get("delivered") == last.message:
                    last.delivered = True
    yield from [last] if last else []


def _asked(message: Message) -> dict[str, Any]:
    metadata, content = message.metadata, message.content
    facts: dict[str, Any] = {
        "message": plain_text(metadata.message_id),
        "asked": plain_text(metadata.message_type),
        "flower_run": metadata.run_id,
        "task": _header(content, wire.CONFIG) or {},
        "bytes_down": wire.payload_bytes(content.array_records.values()),
    }
    with suppress(BadMessageError):
        instruction = wire.unpack_header(content, Instruction)
        facts |= {"run": instruction.stamp.run, "round": instruction.stamp.round}
        facts["settings"] = {"algorithm": instruction.algorithm, **instruction.settings}
        if step := instruction.step:
            facts["sum_of"] = step.purpose
            if step.name == "masked upload":
                facts["sum_sites"] = len(step.sealed) + 1
    return facts


def _left(reply: Message) -> dict[str, Any]:
    if reply.has_error():
        reason = sent = reply.error.reason or ""
        with suppress(ValidationError):
            reason = QueryError.model_validate_json(sent).text
        return {"refusal": reason, "header_bytes": len(sent.encode())}
    content = reply.content
    header = str(content.config_records[wire.HEADER]["json"]).encode()
    digest, tensors = hashlib.sha256(header), {}
    for key, record in content.array_records.items():
        for name, array in record.items():
            digest.update(array.data)
            tensors[f"{key}/{name}"] = f"{array.dtype}{list(array.shape)}"
    size = 0
    with suppress(BadMessageError):  # Only the reply to a round's message has a report.
        size = wire.Reply(wire.unpack_header(content, Report), content).counted_bytes
    facts = {"header": _header(content, wire.HEADER), "header_bytes": len(header)}
    return facts | {"tensors": tensors, "bytes_up": size, "sha256": digest.hexdigest()}


def _header(content: RecordDict, record: str) -> dict[str, Any] | None:
    try:
        return dict(json.loads(str(content.config_records[record]["json"])))
    except (KeyError, ValueError, TypeError, RecursionError):
        return None
