"""The settings that a strategy takes, and that travel to the clients."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from pydantic import model_validator

from task.common import SettingsError
from task.config.aggregation_settings import FEWEST_MEMBERS, MOST_MEMBERS, PartSettings
from task.config.declarations import flat_name, setting
from task.config.plan import Plan
from task.config.round_settings import (
    FaultSettings,
    LocalTrainingSettings,
    ParticipationSettings,
    probability,
)
from task.config.scoring_settings import ScoringSettings

_BUFFER_SIZE = 10
# A simulation keeps the model that each busy client started from.
_CONCURRENCY = 100


class TrainingSettings(
    ScoringSettings, PartSettings, FaultSettings, ParticipationSettings, LocalTrainingSettings
):
    """The settings that every algorithm has. A subclass adds an algorithm's own, with `setting`.

    Each is an attribute, with underscores for the hyphens of its flag.

    Examples:
        >>> class Settings(TrainingSettings):
        ...     gamma: float = setting(0.9, "The server's momentum.", ge=0, lt=1)
        >>> settings = Settings.parse({"gamma": 0.5, "lr": 1, "lr-milestones": "50,75"})
        >>> settings.gamma, settings.lr_milestones, settings.rate(round=60)
        (0.5, (50, 75), 0.1)
        >>> Settings.parse({"gamma": 2})
        Traceback (most recent call last):
        task.common.errors.SettingsError: gamma must be a number, at least 0 and below 1; got 2.
    """

    alternatives = (
        ("local-epochs", "local-steps", "local-seconds"),
        ("fraction", "clients-per-round"),
    )

    @model_validator(mode="after")
    def _check_patience(self) -> Self:
        if self.patience and not (self.validation_fraction and self.eval_every):
            raise ValueError("patience needs validation-fraction and eval-every above 0.")
        return self

    @model_validator(mode="after")
    def _check_clock(self) -> Self:
        if self.client_speeds and self.expected_sites:
            raise ValueError(
                "client-speeds is only for a simulation: sites take the time that they take. "
                "Leave it out."
            )
        return self

    @model_validator(mode="after")
    def _check_privacy(self) -> Self:
        for field, reason in self._fixed_by_privacy().items():
            if (value := getattr(self, field)) != TrainingSettings.model_fields[field].default:
                raise ValueError(f"{flat_name(field)} cannot be {value} with {reason}.")
        return self

    def _fixed_by_privacy(self) -> dict[str, str]:
        """Return the fields that a secure sum or DP holds at their default, each with the cause."""
        fixed = {}
        if self.sums_securely:
            fixed["transfer_precision"] = "a secure sum: a masked entry always takes 8 bytes"
        if self.uses_dp:
            fixed["patience"] = "dp-epsilon: it needs each client's own loss"
        if self.selection == "highest-loss" and (self.uses_dp or self.sums_scores):
            cause = "dp-epsilon" if self.uses_dp else "secure-scores"
            fixed["selection"] = f"{cause}: it needs each client's own loss"
        if self.uses_dp:
            fixed |= {
                "batch_order": "dp-epsilon: each batch is a Poisson sample",
                "last_batch": "dp-epsilon: each batch is a Poisson sample",
                "local_seconds": "dp-epsilon: the noise is set for a known number of steps",
                "horizon": "dp-epsilon: the baseline hazard is not noised",
                "mixed_precision": "dp-epsilon: clipping needs exact norms",
            }
        return fixed

    def check_count(self, clients: int, selected: int | None = None) -> None:
        super().check_count(clients, selected)
        self.check_sum_size(clients, selected)

    def check_sum_size(self, clients: int, selected: int | None = None) -> None:
        """Refuse a secure sum for which so many `clients` are too few or too many."""
        if not self.sums_securely:
            return
        selected = selected or self.count(clients)
        if clients > MOST_MEMBERS:  # All of them are in the sum of scores.
            fault = f"at most {MOST_MEMBERS} clients, and there are {clients}"
        elif selected < FEWEST_MEMBERS:
            fault = f"at least {FEWEST_MEMBERS} clients, and a round selects {selected}"
        else:
            return
        raise SettingsError(
            f"A secure sum takes {fault}. With combine = mean the server sees each update instead."
        )

    def refuse_overrides(self, config: Mapping[str, object]) -> None:
        """Refuse a Flower config that gives a setting another value, which would be ignored."""
        values = self.model_dump(by_alias=True)
        for key, value in config.items():
            if key not in ("protocol", "json") and values.get(flat_name(key), value) != value:
                raise SettingsError(
                    f"{key} in train_config or evaluate_config would be ignored. "
                    f"Give it to the strategy instead, as {key.replace('-', '_')}={value!r}."
                )


class MomentumSettings(TrainingSettings):
    """Adds the momentum β of local SGD."""

    momentum: float = setting(0.0, "Local momentum β, which restarts every round.", ge=0, lt=1)

    def unused(self) -> dict[str, str]:
        unused = {} if self.optimizer == "sgd" else {"momentum": f"optimizer is {self.optimizer}"}
        return super().unused() | unused

    def plan(self, round: int, client: str) -> Plan:
        plan = super().plan(round, client)
        return replace(plan, momentum=self.momentum) if self.momentum else plan


def proximal_term(default: float, **bounds: Any) -> Any:
    """Declare prox-mu, whose default and range differ between algorithms."""
    help = "The proximal term μ, a pull towards the global model."
    return setting(default, help, auto="0.01 for fedprox, and 0 for fednova.", **bounds)


class ProximalSettings(MomentumSettings):
    """Adds the proximal term μ of local SGD."""

    prox_mu: float = proximal_term(0.0, ge=0)

    def plan(self, round: int, client: str) -> Plan:
        return replace(super().plan(round, client), prox_mu=self.prox_mu)


class LogitAdjustmentSettings(TrainingSettings):
    """Adds logit adjustment, for an algorithm whose client rule is `LogitAdjusted`."""

    logit_adjustment: float | None = setting(
        None,
        "Adds so many times the logarithm of a client's class shares to its logits. Try 1.",
        auto="0.",
        ge=0,
    )

    @model_validator(mode="after")
    def _check_adjustment(self) -> Self:
        if self.uses_dp and self.logit_adjustment:
            raise ValueError(
                "dp-epsilon cannot go with logit-adjustment: it would count labels without noise."
            )
        return self

    @property
    def prior_scale(self) -> float:
        """The factor τ of the log class shares."""
        return self.logit_adjustment or 0.0


class BufferSettings(TrainingSettings):
    """Adds the buffer of asynchronous training, in place of a selection for each round."""

    buffer_size: int | None = setting(
        None,
        "How many different clients' updates make a round.",
        auto=f"half of concurrency, at most {_BUFFER_SIZE}, and at least what a secure sum needs.",
        ge=1,
    )
    concurrency: int | None = setting(
        None, "How many clients train at once.", auto=f"all, and at most {_CONCURRENCY}.", ge=1
    )
    staleness_exponent: float = setting(
        0.5, "An update that is τ rounds old is divided by (1 + τ) to this power.", ge=0, le=1
    )

    @model_validator(mode="after")
    def _check_patience_at_sites(self) -> Self:
        if self.patience and self.expected_sites:
            raise ValueError(
                "patience needs every site's loss in each round, and a buffer does not wait for "
                "the sites that are training. Leave it out."
            )
        return self

    def unused(self) -> dict[str, str]:
        names = ("fraction", "clients-per-round", "selection")
        reason = "a round takes the first buffer-size clients to finish, of concurrency that train"
        top_k = self.unused_parts("a client holds its whole update until a buffer is full", "top-k")
        return super().unused() | dict.fromkeys(names, reason) | top_k

    def at_once(self, clients: int) -> int:
        """Return how many of so many `clients` train at the same time."""
        return min(self.concurrency or _CONCURRENCY, clients)

    def buffer(self, clients: int, fewest_sites: int) -> int:
        """Return how many updates make a round, where a secure sum needs `fewest_sites`."""
        for_sum = max(FEWEST_MEMBERS, fewest_sites) if self.sums_securely else 1
        usual = min((self.at_once(clients) + 1) // 2, _BUFFER_SIZE)
        return self.buffer_size or max(usual, for_sum, self.min_clients)

    def count(self, clients: int) -> int:
        """Return the most updates that a round can have."""
        return self.buffer_size or clients

    def check_count(self, clients: int, selected: int | None = None) -> None:
        self.check_sum_size(clients)
        super().check_count(clients)

    def check_sum_size(self, clients: int, selected: int | None = None) -> None:
        if self.count(clients) > clients:
            raise SettingsError(
                f"buffer-size is {self.buffer_size}, but there are {clients} clients, and a buffer "
                "takes one update from each. Lower it."
            )
        super().check_sum_size(clients)


class SecondUploadSettings(TrainingSettings):
    """Adds the simulated loss of FedNova's second upload."""

    drop_second_upload: float = probability(
        "Simulated: the chance that the cumulative update is lost."
    )

    def drop_rates(self) -> dict[str, float]:
        return super().drop_rates() | {"second upload": self.drop_second_upload}
