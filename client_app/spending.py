"""One message's DP-SGD at a client: how much noise, from which secret, and what it costs."""

import hashlib
import hmac
import json
import secrets
from functools import cached_property
from typing import Any

from client_app.ledger import Ledger
from client_app.node import Node
from strategies.parts.client_rules import ClientRule
from strategies.protocol.messages import Instruction
from task.common import RefusalError, write_atomically
from task.common.storage import checksum
from task.training.plan import Plan
from task.training.private.accountant import Charge, epsilon_of, noise_for, sampling_rate


class Spending:
    """A `PrivateLearner` draws on it for each fit. Nothing may leave before `settle`."""

    def __init__(self, node: Node, instruction: Instruction, rule: ClientRule[Any]) -> None:
        self._node, self._instruction, self._rule = node, instruction, rule
        self._run, self._delta = instruction.stamp.run, rule.settings.part_choice("dp-delta")
        self._ledger = Ledger(node.ledger_folder(self._run))
        self._fits: dict[str, Charge] = {}

    def draw(self, plan: Plan, inputs: bytes) -> tuple[bytes, Charge]:
        """Return the key of a fit's noise and batches. `inputs` is a digest of its arguments."""
        samples = self._rule.learner.samples
        rate, steps = sampling_rate(plan, samples), plan.total_steps(samples) or 0
        charge = Charge(rate, self._planned.noise, steps)
        key = hmac.digest(self._key, inputs + repr(charge).encode(), "sha256")
        self._fits[hashlib.sha256(key).hexdigest()[:32]] = charge
        return key, charge

    def settle(self) -> float:
        """Charge the fits so far, and return the ε that the run has spent at this client."""
        spent = self._ledger.charge(self._run, self._fits, self._node.budget)
        return epsilon_of(spent, self._delta)

    @cached_property
    def _planned(self) -> Charge:
        """All the steps of the run as it was planned, with the noise that they need."""
        rule, rounds = self._rule, self._instruction.planned_rounds
        if not 0 < rounds <= 1_000_000:
            raise RefusalError("it was not told how many rounds dp-epsilon is for")
        settings, samples = rule.settings, rule.learner.samples
        each = [settings.plan(number, rule.client) for number in range(1, rounds + 2)]
        plans = [plan for own in each[:-1] for plan in rule.training_plans(own)]
        steps = sum(p.total_steps(samples) or 0 for p in (*plans, *rule.personal_plans(each[-1])))
        wanted = [
            sampling_rate(each[0], samples),
            steps,
            settings.part_choice("dp-epsilon"),
            self._delta,
        ]
        # Solving takes a second or more, and a run's messages may each have a process.
        path = self._node.folder(self._run) / "noise.json"
        known = json.loads(path.read_bytes()) if path.exists() else {}
        if known.get("for") != wanted:
            known = {"for": wanted, "noise-multiplier": noise_for(*wanted)}
            write_atomically(path, json.dumps(known).encode())
        planned = Charge(wanted[0], known["noise-multiplier"], steps)
        if self._node.budget and self._run not in self._ledger.runs():
            self._ledger.check([planned], self._node.budget)  # Better now than halfway through.
        return planned

    @cached_property
    def _key(self) -> bytes:
        """The same noise on two different gradients would show their difference."""
        import torch

        rule, instruction, node = self._rule, self._instruction, self._node
        groups = (rule.model, rule.state, rule.auxiliary)
        facts = {
            "round": [self._run, instruction.stamp.round, rule.client],
            "settings": [instruction.algorithm, instruction.settings],
            "task": node.sent_config(),
            "data": node.fingerprint(rule.learner.task) or secrets.token_hex(),
            "tensors": [checksum(tensors, {}) for tensors in groups],
            "machine": [str(rule.learner.device), torch.__version__, torch.get_num_threads()],
        }
        text = json.dumps(facts, sort_keys=True).encode()
        return hmac.digest(self._ledger.secret(), text, "sha256")
