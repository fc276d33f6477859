"""A site that keeps control: it takes messages from the server, and never code."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

from flwr.app import Message

from client_app.guard import error_for
from client_app.policy import Policy
from client_app.process import PROCESS
from novalayer.adapter.envelope import Envelope
from novalayer.adapter.fleet import Fleet, GoneError, LinkError, NotAcceptedError, TooLargeError
from novalayer.deploy.audit import AuditLog
from novalayer.deploy.connection import RETRY_SECONDS, Greeting, Refusals, reach
from novalayer.deploy.kit import SiteKit
from novalayer.deploy.limits import Limits, over_memory
from novalayer.deploy.node_config import node_config
from novalayer.deploy.route import Route
from novalayer.deploy.trainer import Trainer, TrainerDiedError
from novalayer.memory import release_free_memory
from strategies.protocol.messages import Failure
from task.common import NovalayerError, RefusalError, log, write_atomically

_HEARTBEAT_SECONDS = 5.0
# For a plain SuperLink. Ours holds a pull until there is a message.
_BUSY_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.05, 1.0
_IDLE_AFTER_SECONDS = 300.0


@dataclass
class _Work:
    """The message in hand. It outlasts a break of the connection."""

    envelope: Envelope
    deadline: float
    reply: Message | None = None
    is_wanted: bool = True


class WarmSite:
    def __init__(self, kit: SiteKit, route: Route) -> None:
        self._kit, self._route = kit, route
        self._audit = AuditLog(kit.state_dir)
        # It holds the node's id while the server may count it as connected, and is empty after.
        self._node_file = kit.state_dir / "flwr" / "node"
        self._node: int | None = None
        self._work: _Work | None = None
        self._policy: Policy | None = None
        self._last_message = -math.inf

    def run(self) -> None:
        """Run until interrupted, or until the server's refusal proves lasting."""
        self._trainer = Trainer(self._kit.state_dir / "flwr")
        refusals = Refusals(self._kit)
        with closing(self._trainer):
            while True:
                fleet, greeting = reach(self._kit, self._route)
                try:
                    with closing(fleet), self._signed_on(fleet, greeting):
                        refusals.clear()
                        self._serve(fleet)
                except NotAcceptedError:
                    is_new = not self._node_file.exists()
                    refusals.bear(greeting, is_new=is_new)
                except LinkError:
                    time.sleep(RETRY_SECONDS)

    @contextmanager
    def _signed_on(self, fleet: Fleet, greeting: Greeting) -> Iterator[None]:
        if greeting.refuses_key:  # Trying would only fill the server's log.
            raise NotAcceptedError
        stored = self._node_file.read_bytes() if self._node_file.exists() else b""
        node = fleet.sign_on(int(stored) if stored.isdigit() else None)
        write_atomically(self._node_file, str(node).encode(), durable=False)
        if node != self._node:  # The server has restarted, and knows nothing of the old message.
            self._node, self._work = node, None
        log.info("Connected to %s. Waiting for a run.", self._route)
        ended = threading.Event()
        threading.Thread(target=self._keep_alive, args=(fleet, ended), daemon=True).start()
        try:
            yield
        except LinkError as error:
            log.warning("The connection to the server has ended: %s. Connecting again.", error)
            raise LinkError from None  # Whether the key is refused shows on signing on.
        except BaseException:
            ended.set()
            if self._work is None:  # Otherwise the server waits a minute for a restart.
                with suppress(NovalayerError):
                    fleet.sign_off()
                    write_atomically(self._node_file, b"", durable=False)
            raise
        finally:
            ended.set()

    def _keep_alive(self, fleet: Fleet, ended: threading.Event) -> None:
        while not ended.wait(_HEARTBEAT_SECONDS):
            work = self._work
            try:
                fleet.heartbeat()
                if work:
                    fleet.check_running(work.envelope.metadata.run_id)
            except (GoneError, NotAcceptedError):
                if work:
                    work.is_wanted = False
            except LinkError:
                if not ended.is_set():  # A socket can die without a sign.
                    fleet.reopen()

    def _serve(self, fleet: Fleet) -> None:
        while True:
            self._work = self._work or self._next_work(fleet)
            try:
                self._answer(fleet, self._work)
            except GoneError:
                log.info("The server no longer waits for the answer to its last message.")
            envelope, self._work, self._last_message = self._work.envelope, None, time.monotonic()
            with suppress(GoneError):
                fleet.confirm(envelope)
            # Flower's records are reference cycles, and too few objects to start a collection.
            PROCESS.collect_garbage()
            release_free_memory()

    def _next_work(self, fleet: Fleet) -> _Work:
        while True:
            asked = time.monotonic()
            envelope = fleet.poll()
            if envelope:
                return _Work(envelope, time.monotonic() + envelope.metadata.ttl)
            is_idle = asked - self._last_message > _IDLE_AFTER_SECONDS
            if is_idle and self._trainer.is_used:  # That frees its memory, and the GPU.
                self._trainer.replace()
            pause = _IDLE_POLL_SECONDS if is_idle else _BUSY_POLL_SECONDS
            time.sleep(max(asked + pause - time.monotonic(), 0))

    def _answer(self, fleet: Fleet, work: _Work) -> None:
        if time.monotonic() > work.deadline:
            raise GoneError
        work.reply = work.reply or self._reply(fleet, work)
        try:
            fleet.send(work.reply)
        except TooLargeError as error:
            work.reply = self._refusal(work, Failure.REFUSED, f"its reply was not taken: {error}")
            self._audit.record_instead(work.reply)
            fleet.send(work.reply)
        self._audit.confirm()

    def _reply(self, fleet: Fleet, work: _Work) -> Message:
        """Work the reply out, and record it. If it cannot be recorded, the site stops."""
        message = work.envelope.bare()
        try:
            policy = self._current_policy()
            message = _fetch(fleet, work.envelope, policy)
            reply = self._compute(message, work, policy)
        except RefusalError as error:
            reply = self._refusal(work, Failure.REFUSED, str(error))
        except TrainerDiedError:
            cause = "its training process died twice on this message, perhaps for want of memory"
            reply = self._refusal(work, Failure.MACHINE, cause)
        except GoneError:
            self._audit.record(message, None, self._policy)
            raise
        self._audit.record(message, reply, self._policy)
        return reply

    def _compute(self, message: Message, work: _Work, policy: Policy) -> Message:
        limits = Limits(policy, self._kit.state_dir, work.deadline)

        def watch() -> None:
            if not work.is_wanted:
                raise GoneError
            limits.check()

        limits.check_disk()
        answer = self._trainer.answer(message, node_config(self._kit, policy), watch)
        try:
            limits.check_memory()
        except RefusalError:
            self._trainer.replace()
            raise
        return work.envelope.reply(answer.error if answer.has_error() else answer.content)

    def _current_policy(self) -> Policy:
        """A policy that is damaged or gone allows nothing."""
        try:
            policy: Policy | None = self._kit.current_policy()
        except NovalayerError as error:
            log.warning("%s", error)
            policy = None
        before, self._policy = self._policy, policy
        still_approved = policy.approved if policy else ()
        if before and not set(before.approved).issubset(still_approved):
            self._trainer.replace()  # It may have imported code that is no longer approved.
        if policy is None:
            raise RefusalError("the policy in its site.toml is missing or not valid")
        return policy

    def _refusal(self, work: _Work, code: Failure, reason: str) -> Message:
        bare = work.envelope.bare()
        log.warning("Refused the server's %s message: %s", bare.metadata.message_type, reason)
        return work.envelope.reply(error_for(bare, code, reason, self._kit.config.name))


def _fetch(fleet: Fleet, envelope: Envelope, policy: Policy) -> Message:
    try:
        parts = fleet.fetch(envelope, 1e9 * (policy.max_memory_gb or math.inf))
    except TooLargeError:
        raise over_memory(policy) from None
    try:
        return envelope.open(parts)
    except Exception:  # Flower raises many kinds of error on damaged parts.
        raise RefusalError("the message cannot be decoded") from None
