"""The settings of a round: how a client trains, who takes part, and which faults are simulated."""

import math
import re
from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, model_validator

from task.common import SettingsError, derive_rng
from task.common.names import NAME_PATTERN, list_few
from task.config.declarations import Section, setting
from task.config.flat_values import AS_TEXT, parse_rates, parse_work, parsed_by, split_list
from task.config.plan import Plan

ADAM_LR = 0.001
SITE_ROUND_TIMEOUT = 3600.0
_VALIDATION_FOR_PATIENCE = 0.2
_ROUNDING = 1e-9  # 0.29 s at 100 samples a second are 29 samples, and not 28.999.
_WORK_FORM = "a positive whole number (2), a range (2..5) or one number per client (a=1,b=4)"
_RATE_FORM = (
    "a positive number (50), one per client (0=50,1=400), lognormal:MEDIAN:SIGMA, or a CSV file"
)


def _parse_rounds(text: str) -> list[int]:
    rounds = [int(item) for item in split_list(text)]
    if any(number < 1 for number in rounds):
        raise ValueError("rounds count from 1")
    return rounds


def _parse_sites(text: str) -> list[str]:
    names = split_list(text)
    if not all(re.fullmatch(NAME_PATTERN, name) for name in names):
        raise ValueError("not a name")
    return names


def _checked_work(value: object) -> int | str | None:
    if value is None:
        return None
    text = str(value).strip()
    parse_work(text)
    return int(text) if text.isdigit() else text


def _checked_rates(text: str | None) -> str | None:
    if text is not None:
        parse_rates(text)
    return text


_Work = Annotated[int | str | None, BeforeValidator(_checked_work)]
_Rates = Annotated[str | None, AfterValidator(_checked_rates)]


class LocalTrainingSettings(Section):
    """How each client trains in a round."""

    seed: int = setting(0, "The source of all randomness.", ge=0, lt=2**63)
    optimizer: Literal["sgd", "adam", "adamw"] = setting(
        "sgd",
        "The local optimiser. Adam's moments restart every round.",
        auto="adam for masks and volumes, if the algorithm allows it, else sgd.",
    )
    lr: float = setting(
        0.01, "The local learning rate.", auto="by data set, model, algorithm and optimizer.", gt=0
    )
    lr_milestones: Annotated[tuple[int, ...], parsed_by(_parse_rounds), AS_TEXT] = setting(
        (),
        "Rounds from which the rate is multiplied by lr-decay.",
        auto="50,75 for vgg11 on cifar10, the last fifth of the rounds for masks, else none.",
        form="rounds such as 50,75",
    )
    lr_decay: float = setting(0.1, "The factor at each of lr-milestones.", gt=0, le=1)
    weight_decay: float = setting(
        0.0,
        "The L2 penalty that is added to each gradient; for adamw, the decoupled decay.",
        auto="0.0001 for vgg11, else 0.",
        ge=0,
    )
    batch_size: int = setting(
        10, "Samples per step.", auto="32 for vgg11, 2 for masks, 4 for volumes, else 10.", ge=1
    )
    local_epochs: _Work = setting(
        None,
        "Passes over a client's data per round.",
        auto="1, or by data set and model, unless steps or seconds are given.",
        form=_WORK_FORM,
    )
    local_steps: _Work = setting(None, "Steps per round, instead of epochs.", form=_WORK_FORM)
    local_seconds: float | None = setting(
        None,
        "Train for this long each round, instead of epochs. Repeatable only with client-speeds.",
        gt=0,
    )
    client_speeds: _Rates = setting(
        None,
        "Simulated: the samples that a client trains on in a second. It starts a simulated clock, "
        "which local-seconds and round-timeout then read.",
        auto="no simulated clock.",
        form=_RATE_FORM,
    )
    client_bandwidth: _Rates = setting(
        None,
        "Simulated: a client's link in Mbit/s, each way. It needs client-speeds.",
        auto="transfers take no time.",
        form=_RATE_FORM,
    )
    batch_order: Literal["shuffled", "file"] = setting("shuffled", "The order of each epoch.")
    last_batch: Literal["keep", "drop"] = setting(
        "keep", "What to do with a partial last batch. For BatchNorm, a kept one is filled up."
    )
    mixed_precision: Literal["none", "bfloat16"] = setting(
        "none", "Compute in 16 bits while training, for GPUs. The weights keep their precision."
    )
    transfer_precision: Literal["full", "float16", "int8"] = setting(
        "full", "Quantise what is sent: float16 halves the bytes, and int8 quarters them."
    )
    fast_paths: Literal["on", "off"] = setting(
        "on", "off trains and scores through plain PyTorch alone. The last bits may differ."
    )
    validation_fraction: float = setting(
        0.0,
        "The share of the training samples to set aside, and score instead of the test samples.",
        auto=f"{_VALIDATION_FOR_PATIENCE} with patience, else 0.",
        ge=0,
        lt=1,
    )
    patience: int = setting(
        0,
        "Stop after so many rounds without a lower validation loss, and keep the best round's "
        "models. 0: train every round, and keep the last.",
        ge=0,
    )

    @model_validator(mode="before")
    @classmethod
    def _add_implied_defaults(cls, values: Any) -> Any:
        implied = {"lr": ADAM_LR} if values.get("optimizer", "sgd") != "sgd" else {}
        if str(values.get("patience", 0)) != "0":
            implied["validation-fraction"] = _VALIDATION_FOR_PATIENCE
        return implied | values

    def unused(self) -> dict[str, str]:
        unused = {} if self.lr_milestones else {"lr-decay": "no lr-milestones are given"}
        unused |= {} if self.client_speeds else {"client-bandwidth": "no client-speeds are given"}
        return super().unused() | unused

    def speed(self, client: str) -> float:
        """Return the samples that a client trains on in a simulated second."""
        return self._rate_of(client, self.client_speeds or "1", "speed")

    def transfer_seconds(self, client: str, size: int) -> float:
        """Return the simulated time that so many bytes take on a client's link."""
        rates = self.client_bandwidth
        return 8e-6 * size / self._rate_of(client, rates, "bandwidth") if rates else 0.0

    def _rate_of(self, client: str, text: str, purpose: str) -> float:
        rates = parse_rates(text)
        if isinstance(rates, dict):
            return rates[client]
        median, sigma = rates
        return median * math.exp(sigma * derive_rng(self.seed, purpose, client=client).normal())

    def rate(self, round: int) -> float:
        """Return the learning rate η of `round`."""
        passed = sum(round >= milestone for milestone in self.lr_milestones)
        return self.lr * self.lr_decay**passed

    def plan(self, round: int, client: str) -> Plan:
        """Return the local training of `client` in `round`. Server and client both compute it."""
        work = self._work
        amount, most = (work[client],) * 2 if isinstance(work, dict) else work
        if amount < most:
            rng = derive_rng(self.seed, "work", round, client)
            amount = int(rng.integers(amount, most, endpoint=True))
        by_epochs = self.local_steps is None and self.local_seconds is None
        seconds, most_samples = self.local_seconds, None
        if self.local_seconds and self.client_speeds:
            seconds, most_samples = None, int(self.local_seconds * self.speed(client) + _ROUNDING)
        return Plan(
            lr=self.rate(round),
            batch_size=self.batch_size,
            epochs=amount if by_epochs else None,
            steps=None if self.local_steps is None else amount,
            seconds=seconds,
            most_samples=most_samples,
            weight_decay=self.weight_decay,
            shuffle=self.batch_order == "shuffled",
            drop_last=self.last_batch == "drop",
        )

    def quantised(self, model: Collection[str], buffers: Collection[str]) -> set[str]:
        """Return the names of the tensors that are sent in fewer bits.

        Buffers never are, because they hold variances and counts.
        """
        return set() if self.transfer_precision == "full" else set(model) - set(buffers)

    def check_work_covers(self, clients: Collection[str], *, and_no_others: bool = False) -> None:
        """Refuse epochs, steps or rates per client that leave out one of the `clients`."""
        for name, text in (("speeds", self.client_speeds), ("bandwidth", self.client_bandwidth)):
            rates = text and parse_rates(text)
            if isinstance(rates, dict) and (missing := [c for c in clients if c not in rates]):
                raise SettingsError(f"client-{name} has no value for client {list_few(missing)}.")
        listed = self._work
        if not isinstance(listed, dict):
            return
        name = "local-epochs" if self.local_steps is None else "local-steps"
        missing = [client for client in clients if client not in listed]
        if missing:
            raise SettingsError(f"{name} has no value for client {', '.join(missing[:10])}.")
        others = ", ".join([client for client in listed if client not in clients][:10])
        if others and and_no_others:
            raise SettingsError(f"{name} lists {others}, but no client has that id.")

    @property
    def _work(self) -> tuple[int, int] | dict[str, int]:
        return parse_work(str(self.local_steps or self.local_epochs or 1))


class ParticipationSettings(Section):
    """Which clients take part in a round, and how long the server waits for them."""

    fraction: float | None = setting(
        None,
        "The share of the clients that trains in each round.",
        auto="1, unless clients-per-round is given.",
        gt=0,
        le=1,
    )
    clients_per_round: int | None = setting(
        None, "How many clients train in each round, instead of fraction.", ge=1
    )
    selection: Literal["uniform", "size", "least-selected", "highest-loss"] = setting(
        "uniform", "How each round's clients are chosen."
    )
    eval_every: int = setting(
        1,
        "Score every so many rounds, and the last. 0: only the last.",
        auto="a quarter of the rounds and at most 10 for masks, else 1.",
        ge=0,
    )
    min_clients: int = setting(1, "A round with fewer accepted updates is skipped.", ge=1)
    max_skipped_rounds: int = setting(
        3, "So many skipped rounds in a row end the run, unless the losses were simulated.", ge=1
    )
    round_timeout: float | None = setting(
        None,
        "Seconds until a round goes on with the replies that it has: simulated ones with "
        "client-speeds. 0: no deadline.",
        auto=f"0 in simulation, {SITE_ROUND_TIMEOUT:g} across sites.",
        ge=0,
        le=1e7,
    )
    join_timeout: float = setting(600.0, "Seconds to wait for missing clients.", gt=0, le=1e7)
    expected_sites: Annotated[tuple[str, ...], parsed_by(_parse_sites), AS_TEXT] = setting(
        (),
        "The sites to wait for; others that connect take part too. Without it, `deploy submit` "
        "waits for all, and any other run is a simulation.",
        form="names such as a,b",
    )

    def count(self, clients: int) -> int:
        """Return how many of so many `clients` a round selects."""
        return self.clients_per_round or max(1, int((self.fraction or 1) * clients + 0.5))

    def check_count(self, clients: int, selected: int | None = None) -> None:
        """Refuse a selection that so many `clients` cannot fill. `selected` overrides its size."""
        count = selected or self.count(clients)
        if count > clients:
            raise SettingsError(f"clients-per-round is {count}, but there are {clients} clients.")
        if self.min_clients > count:
            raise SettingsError(f"min-clients is {self.min_clients}, but a round selects {count}.")


def probability(help: str) -> Any:
    """Declare a setting that is a chance, and 0 by default."""
    return setting(0.0, help, ge=0, le=1)


class FaultSettings(Section):
    """Simulated faults: absent clients, lost messages, and links that fail in bursts."""

    availability: float = setting(
        1.0, "Simulated: the chance that a client can be chosen.", gt=0, le=1
    )
    drop_broadcast: float = probability("Simulated: the chance that the global model is lost.")
    drop_upload: float = probability("Simulated: the chance that a first or only upload is lost.")
    burst_start: float = probability("Simulated: the chance per round that a good link turns bad.")
    burst_end: float = setting(0.5, "The chance per round that a bad link recovers.", gt=0, le=1)
    burst_drop: float = setting(1.0, "The chance that a bad link loses a message.", gt=0, le=1)

    def unused(self) -> dict[str, str]:
        names = () if self.burst_start else ("burst-end", "burst-drop")
        return super().unused() | dict.fromkeys(names, "burst-start is 0")

    def drop_rates(self) -> dict[str, float]:
        """Return the simulated loss rate on a good link, for each message of a round in turn."""
        return {"broadcast": self.drop_broadcast, "upload": self.drop_upload}
