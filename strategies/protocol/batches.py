"""How the messages of several simulated clients travel as one, and their updates as one sum."""

import json
from collections.abc import Iterable

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Error, RecordDict

from strategies.protocol.header import Header
from strategies.protocol.messages import TrainingReport
from strategies.protocol.wire import unpack_header
from task.common import Tensors

BATCH, GROUPS, TICKET, PARTIAL_SUM = "batch", "groups", "ticket", "partial-sum"
POSITION = "position"
"""The record that says which of a simulation's clients is meant, where one node hosts them all."""
GROUPS_IN_A_SERIES = 4
"""The updates are added in a fixed tree: those of a group, the groups of a series, and the series.

Each level adds in order. So a worker that has the start of a series may add its groups as far as it
has them, and the server goes on from there, with the same rounding whoever does how much.
"""


class Summand(Header):
    """Lets a worker add a client's update to a partial sum, if it is as the server expects.

    The server would accept such an update, so it never has to take one out of a sum.
    """

    samples: int
    steps: int
    scalars: dict[str, float]
    tensors: str
    """A digest of the names, shapes and dtypes of the update."""
    weight: float
    normaliser: float
    plain: frozenset[str]
    """The tensors that are not normalised."""

    def expects(self, report: TrainingReport) -> bool:
        """Tell whether `report` is of the expected work, and has nothing that is not finite."""
        work = report.samples, report.steps, report.scalars
        return work == (self.samples, self.steps, self.scalars) and not report.fault_in_numbers()


class Ticket(Header):
    """Admits a request to a batch."""

    share: float
    """How much of a group its work fills."""
    summand: Summand | None = None


def ticket_in(content: RecordDict) -> Ticket:
    """Return a request's ticket. One that a hook has made by itself fills a group."""
    return unpack_header(content, Ticket, TICKET) if TICKET in content else Ticket(share=1.0)


def add_partial_sum(total: Tensors, part: Tensors) -> None:
    """Add `part` to `total`, which may be empty. It takes over the arrays that it lacks."""
    for name, tensor in part.items():
        if name not in total:
            total[name] = tensor
        elif total[name].flags.writeable:
            total[name] += tensor
        else:
            total[name] = np.asarray(total[name] + tensor)


def pack_batch(members: Iterable[RecordDict | Error]) -> RecordDict:
    """Return the contents of several messages as one. A record that they share is held once."""
    batch, entries = RecordDict(), list[object]()
    names: dict[str, dict[object, str]] = {}
    for member in members:
        if isinstance(member, Error):
            entries.append([member.code, member.reason])
            continue
        entry = {}
        for key, record in member.items():
            known = names.setdefault(key, {})
            is_arrays = isinstance(record, ArrayRecord)
            identity = (*record, *map(id, record.values())) if is_arrays else id(record)
            if identity not in known:
                known[identity] = f"{key}/{len(known)}"
                batch[known[identity]] = record
            entry[key] = known[identity]
        entries.append(entry)
    batch[BATCH] = ConfigRecord({"members": json.dumps(entries)})
    return batch


def unpack_batch(batch: RecordDict) -> list[RecordDict | Error]:
    """Undo `pack_batch`."""
    members: list[RecordDict | Error] = []
    content, names = RecordDict(), dict[str, str]()
    for entry in json.loads(str(batch[BATCH]["members"])):
        if isinstance(entry, list):
            members.append(Error(*entry))
            continue
        # Copying the member before is quicker than having Flower check each record again.
        content = content.copy()
        for key in names.keys() - entry.keys():
            del content[key]
        content.update({key: batch[name] for key, name in entry.items() if names.get(key) != name})
        members.append(content)
        names = entry
    return members
