"""Which client is on which node, and whether it may take part."""

from collections import Counter
from dataclasses import dataclass

from flwr.app import RecordDict
from flwr.serverapp import Grid

from strategies.engine.query import NodeQuery
from strategies.engine.state import ClientRecord, ServerState, id_order
from strategies.protocol.messages import JOIN, ClientInfo
from strategies.protocol.wire import BadMessageError, signature
from strategies.settings.schema import split_list
from strategies.settings.training import TrainingSettings
from task.common.errors import SettingsError
from task.common.log import log


@dataclass(frozen=True)
class Member:
    node: int
    profile: ClientInfo


class Roster:
    def __init__(
        self,
        grid: Grid,
        question: RecordDict,
        settings: TrainingSettings,
        state: ServerState,
        *,
        simulated: bool,
    ) -> None:
        self._settings, self._progress = settings, state.progress
        self._signature = signature(state.model)
        self._members: dict[str, Member] = {}
        self._assembled = False
        self._query = NodeQuery(
            grid,
            JOIN,
            question,
            ClientInfo,
            admit=self._admit,
            timeout=settings.join_timeout,
            simulated=simulated,
        )

    @property
    def simulated(self) -> bool:
        return self._query.simulated

    @property
    def buffers(self) -> tuple[str, ...]:
        return self._first.buffers

    @property
    def private(self) -> tuple[str, ...]:
        return self._first.private

    def assemble(self) -> None:
        """Wait until the expected clients have joined."""
        self._query.wait_for(
            self._missing, required=split_list(self._settings.expected_sites) or None
        )
        self._assembled, self._progress.has_global_model = True, not self.private
        if not self._settings.expected_sites:
            self._settings.check_count(len(self._members))
        devices = Counter(member.profile.device for member in self._members.values())
        where = ", ".join(f"{count} on {device}" for device, count in sorted(devices.items()))
        log.info("Clients that train: %s.", where)
        if self._first.note:
            log.info("%s", self._first.note)

    def online(self) -> dict[str, Member]:
        """Let newcomers in, and return who is connected. Waits if they are too few."""

        def too_few() -> str | None:
            if len(self._connected()) >= self._settings.min_clients:
                return None
            absent = [
                m.profile.name for c, m in self._members.items() if c not in self._connected()
            ]
            return ", ".join(absent) or "more clients"

        self._query.poll()
        if too_few():
            self._query.wait_for(too_few, required=())
        return self._connected()

    def close(self) -> None:
        self._query.close()

    @property
    def _first(self) -> ClientInfo:
        return next(iter(self._members.values())).profile

    def _connected(self) -> dict[str, Member]:
        ordered = sorted(self._members.items(), key=lambda item: id_order(item[0]))
        return {client: m for client, m in ordered if m.node in self._query.connected}

    def _missing(self) -> str | None:
        if sites := split_list(self._settings.expected_sites):
            joined = {member.profile.name for member in self._connected().values()}
            return ", ".join(site for site in sites if site not in joined) or None
        size = self._first.federation_size if self._members else None
        expected = size or self._settings.min_clients
        short = expected - len(self._members)
        return f"{short} of {expected} clients" if short > 0 else None

    def _admit(self, node: int, profile: ClientInfo) -> None:
        client = profile.client
        holder, record = self._members.get(client), self._progress.clients.get(client)
        if holder and holder.node != node and holder.node in self._query.connected:
            raise BadMessageError(f"its client id {client} is in use by {holder.profile.name}")
        if record and record.name != profile.name:
            raise BadMessageError(f"its client id {client} belongs to {record.name}")
        if record and (record.samples, record.test_samples) != (
            profile.samples,
            profile.test_samples,
        ):
            raise BadMessageError(
                f"it has {profile.samples} training and {profile.test_samples} held-out samples, "
                f"but joined this run with {record.samples} and {record.test_samples}"
            )
        first = self._first if self._members else profile
        expected = self._signature, first.buffers, first.private
        if (profile.tensors, profile.buffers, profile.private) != expected:
            raise BadMessageError("its model's names, shapes or dtypes differ from the server's")
        try:
            self._settings.check_work_covers([client])
        except SettingsError as error:
            raise BadMessageError(str(error)) from None

        if not self._members and not self._settings.expected_sites:
            self._query.simulated |= profile.simulated
        self._members[client] = Member(node, profile)
        if record is None:
            self._progress.clients[client] = ClientRecord(
                name=profile.name,
                samples=profile.samples,
                test_samples=profile.test_samples,
                label_counts=profile.label_counts,
            )
        if self._assembled or self._settings.expected_sites:
            log.info(
                "%s joined as client %s with %d samples, on %s.",
                *(profile.name, client, profile.samples, profile.device),
            )
