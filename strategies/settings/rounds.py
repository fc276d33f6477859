"""Who trains in a round, how much, and what goes wrong on the way."""

import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from strategies.settings.schema import Section, flat_name, setting, split_list
from strategies.settings.work import WORK_FORM, checked_work, parse_work
from task.common import SettingsError, derive_rng
from task.common.names import NAME_PATTERN
from task.training.plan import Plan

SITE_ROUND_TIMEOUT = 3600.0
ADAM_LR = 0.001
_VALIDATION_FOR_PATIENCE = 0.2


def _rounds_list(text: str) -> str:
    if any(int(item) < 1 for item in split_list(text)):
        raise ValueError("rounds count from 1")
    return text


def _names_list(text: str) -> str:
    if not all(re.fullmatch(NAME_PATTERN, name) for name in split_list(text)):
        raise ValueError("not a name")
    return text


def probability(help: str) -> Any:
    return setting(0.0, help, ge=0, le=1)


LocalWork = Annotated[int | str | None, BeforeValidator(checked_work)]


class RoundSettings(Section):
    alternatives = (
        ("local-epochs", "local-steps", "local-seconds"),
        ("fraction", "clients-per-round"),
    )

    seed: int = setting(0, "The source of all randomness.", ge=0, lt=2**63)
    optimizer: Literal["sgd", "adam", "adamw"] = setting(
        "sgd", "The local optimiser. Adam's moments restart every round."
    )
    lr: float = setting(
        0.01, "The local learning rate.", auto="by data set, model and optimizer.", gt=0
    )
    lr_milestones: Annotated[str, AfterValidator(_rounds_list)] = setting(
        "",
        "Rounds from which the rate is multiplied by lr-decay.",
        auto="50,75 for vgg11 on cifar10, else none.",
        form="rounds such as 50,75",
    )
    lr_decay: float = setting(0.1, "The factor at each of lr-milestones.", gt=0, le=1)
    weight_decay: float = setting(
        0.0,
        "The L2 penalty that is added to each gradient; for adamw, the decoupled decay.",
        auto="0.0001 for vgg11, else 0.",
        ge=0,
    )
    batch_size: int = setting(10, "Samples per step.", auto="32 for vgg11, else 10.", ge=1)
    local_epochs: LocalWork = setting(
        None,
        "Passes over a client's data per round.",
        auto="1 (2 for vgg11 on cifar10), unless steps or seconds are given.",
        form=WORK_FORM,
    )
    local_steps: LocalWork = setting(None, "Steps per round, instead of epochs.", form=WORK_FORM)
    local_seconds: float | None = setting(
        None, "Train for this long each round, instead of epochs. Not repeatable.", gt=0
    )
    batch_order: Literal["shuffled", "file"] = setting("shuffled", "The order of each epoch.")
    last_batch: Literal["keep", "drop"] = setting("keep", "What to do with a partial last batch.")
    mixed_precision: Literal["none", "bfloat16"] = setting(
        "none", "Compute in 16 bits while training. It is meant for GPUs; the weights stay whole."
    )
    transfer_precision: Literal["full", "float16", "int8"] = setting(
        "full", "float16 halves the bytes that are sent, and int8 quarters them. Both round."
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

    fraction: float | None = setting(
        None,
        "The share of the clients that trains in each round.",
        auto="1, unless clients-per-round is given.",
        gt=0,
        le=1,
    )
    clients_per_round: int | None = setting(None, "How many train, instead of a share.", ge=1)
    selection: Literal["uniform", "size", "least-selected", "highest-loss"] = setting(
        "uniform", "How each round's clients are chosen."
    )
    eval_every: int = setting(
        1, "Score every so many rounds, and the last. 0: only the last.", ge=0
    )

    min_clients: int = setting(1, "A round with fewer accepted updates is skipped.", ge=1)
    max_skipped_rounds: int = setting(
        3, "So many skipped rounds in a row end the run, unless the losses were simulated.", ge=1
    )
    round_timeout: float | None = setting(
        None,
        "Seconds until a round goes on with the replies that it has. 0: no deadline.",
        auto=f"0 in simulation, {SITE_ROUND_TIMEOUT:g} across sites.",
        ge=0,
        le=1e7,
    )
    join_timeout: float = setting(600.0, "Seconds to wait for missing clients.", gt=0, le=1e7)
    expected_sites: Annotated[str, AfterValidator(_names_list)] = setting(
        "",
        "The sites to wait for; others that connect take part too. Without any, a simulation.",
        form="names such as a,b",
    )

    availability: float = setting(
        1.0, "Simulated: the chance that a client can be chosen.", gt=0, le=1
    )
    drop_broadcast: float = probability("Simulated: the chance that the global model is lost.")
    drop_upload: float = probability("Simulated: the chance that a first or only upload is lost.")
    burst_start: float = probability("Simulated: the chance per round that a good link turns bad.")
    burst_end: float = setting(0.5, "The chance per round that a bad link recovers.", gt=0, le=1)
    burst_drop: float = setting(1.0, "The chance that a bad link loses a message.", gt=0, le=1)

    @model_validator(mode="before")
    @classmethod
    def _with_what_others_imply(cls, values: Any) -> Any:
        implied = {"lr": ADAM_LR} if values.get("optimizer", "sgd") != "sgd" else {}
        if str(values.get("patience", 0)) != "0":
            implied["validation-fraction"] = _VALIDATION_FOR_PATIENCE
        return implied | values

    @model_validator(mode="after")
    def _patience_has_scores(self) -> Self:
        if self.patience and not (self.validation_fraction and self.eval_every):
            raise ValueError("patience needs validation-fraction and eval-every above 0.")
        return self

    def unused(self) -> dict[str, str]:
        unused = super().unused()
        if not split_list(self.lr_milestones):
            unused["lr-decay"] = "no lr-milestones are given"
        if not self.burst_start:
            unused |= dict.fromkeys(("burst-end", "burst-drop"), "burst-start is 0")
        return unused

    def rate(self, round: int) -> float:
        """Return the learning rate η of `round`."""
        passed = sum(round >= int(milestone) for milestone in split_list(self.lr_milestones))
        return self.lr * self.lr_decay**passed

    def plan(self, round: int, client: str) -> Plan:
        """Return what `client` is to do in `round`. Server and client both work it out."""
        work, rng = self._work, derive_rng(self.seed, "work", round, client)
        amount = work[client] if isinstance(work, dict) else int(rng.integers(*work, endpoint=True))
        by_epochs = self.local_steps is None and self.local_seconds is None
        return Plan(
            lr=self.rate(round),
            batch_size=self.batch_size,
            epochs=amount if by_epochs else None,
            steps=None if self.local_steps is None else amount,
            seconds=self.local_seconds,
            weight_decay=self.weight_decay,
            shuffle=self.batch_order == "shuffled",
            drop_last=self.last_batch == "drop",
        )

    def halved(self, model: Collection[str], buffers: Collection[str]) -> set[str]:
        """Return the tensors that travel in fewer bits. Buffers hold variances and counts."""
        return set() if self.transfer_precision == "full" else set(model) - set(buffers)

    def drop_rates(self) -> dict[str, float]:
        """Return the simulated loss rate on a good link, for each message of a round in turn."""
        return {"broadcast": self.drop_broadcast, "upload": self.drop_upload}

    def count(self, clients: int) -> int:
        """Return how many of `clients` a round selects."""
        return self.clients_per_round or max(1, int((self.fraction or 1) * clients + 0.5))

    def check_work_covers(self, clients: Collection[str], *, and_no_others: bool = False) -> None:
        """Refuse a list of local work that does not match the `clients`."""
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

    def refuse_overrides(self, config: Mapping[str, object]) -> None:
        """Refuse a Flower config that names a setting with another value: it would be ignored."""
        values = self.model_dump(by_alias=True)
        for key, value in config.items():
            if key not in ("protocol", "json") and values.get(flat_name(key), value) != value:
                raise SettingsError(
                    f"{key} in train_config or evaluate_config would be ignored. "
                    f"Give it to the strategy instead, as {key.replace('-', '_')}={value!r}."
                )

    def check_count(self, clients: int) -> None:
        """Refuse a selection that so many `clients` cannot fill."""
        count = self.count(clients)
        if count > clients:
            raise SettingsError(f"clients-per-round is {count}, but there are {clients} clients.")
        if self.min_clients > count:
            raise SettingsError(f"min-clients is {self.min_clients}, but a round selects {count}.")

    @property
    def _work(self) -> tuple[int, int] | dict[str, int]:
        return parse_work(str(self.local_steps or self.local_epochs or 1))
