"""The settings that every strategy takes, and that travel to the clients."""

from dataclasses import replace
from typing import Any, Self

from pydantic import model_validator

from strategies.settings.privacy import FEWEST_MEMBERS, MOST_MEMBERS, PrivacySettings
from strategies.settings.rounds import RoundSettings, probability
from strategies.settings.schema import setting
from task.common import SettingsError
from task.training.plan import Plan


class TrainingSettings(PrivacySettings, RoundSettings):
    """The settings of every algorithm. A subclass adds its own, with `setting`."""

    @model_validator(mode="after")
    def _fits_its_privacy(self) -> Self:
        refused: dict[str, tuple[str, str]] = {}
        if self.sums_securely:
            refused["transfer-precision"] = "a secure sum", "a masked entry always takes 8 bytes"
        if self.sums_scores or self.is_private:
            mode = "dp-epsilon" if self.is_private else "secure-scores"
            needs_losses = mode, "it needs each client's own loss"
            refused |= {"patience": needs_losses} if self.is_private else {}
            refused |= {"selection": needs_losses} if self.selection == "highest-loss" else {}
        if self.is_private:
            drawn = "dp-epsilon", "each batch is a Poisson sample"
            refused |= {"batch-order": drawn, "last-batch": drawn}
            refused["local-seconds"] = "dp-epsilon", "the noise is set for a known number of steps"
            refused["mixed-precision"] = "dp-epsilon", "clipping needs exact norms"
        for name, (mode, reason) in refused.items():
            field = name.replace("-", "_")
            if (value := getattr(self, field)) != RoundSettings.model_fields[field].default:
                raise ValueError(f"{name} cannot be {value} with {mode}: {reason}.")
        return self

    def check_count(self, clients: int) -> None:
        super().check_count(clients)
        self.check_sum_size(clients)

    def check_sum_size(self, clients: int) -> None:
        """Refuse a secure sum that so many `clients` are too few or too many for."""
        if not self.sums_securely:
            return
        if clients > MOST_MEMBERS:  # All of them are in the sum of scores.
            fault = f"at most {MOST_MEMBERS} clients, and there are {clients}"
        elif self.count(clients) < FEWEST_MEMBERS:
            fault = f"at least {FEWEST_MEMBERS} clients, and a round selects {self.count(clients)}"
        else:
            return
        raise SettingsError(
            f"A secure sum takes {fault}. With combine = mean the server sees each update instead."
        )


class MomentumSettings(TrainingSettings):
    """Adds the local momentum β of `Sgd`."""

    momentum: float = setting(0.0, "Local momentum β, which restarts every round.", ge=0, lt=1)

    def unused(self) -> dict[str, str]:
        idle = {} if self.optimizer == "sgd" else {"momentum": f"optimizer is {self.optimizer}"}
        return super().unused() | idle

    def plan(self, round: int, client: str) -> Plan:
        return replace(super().plan(round, client), momentum=self.momentum)


def proximal_term(default: float, **bounds: Any) -> Any:
    help = "The proximal term μ, a pull towards the global model."
    return setting(default, help, auto="0.01 for fedprox, and 0 for fednova.", **bounds)


class ProximalSettings(MomentumSettings):
    """Adds the proximal term μ of `Sgd`."""

    prox_mu: float = proximal_term(0.0, ge=0)

    def plan(self, round: int, client: str) -> Plan:
        return replace(super().plan(round, client), prox_mu=self.prox_mu)


class SecondUploadSettings(TrainingSettings):
    """Adds the setting of the exchange `SecondUpload`."""

    drop_second_upload: float = probability(
        "Simulated: the chance that the cumulative update is lost."
    )

    def drop_rates(self) -> dict[str, float]:
        return super().drop_rates() | {"second upload": self.drop_second_upload}
