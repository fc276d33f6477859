"""The settings that swap one of an algorithm's parts."""

import inspect
from functools import cache
from typing import Any, Literal

from pydantic import model_validator

from strategies.settings.schema import Section, setting

SERVER_STEP = ("server-optimizer", "server-lr", "server-momentum", "server-beta2", "server-tau")
ALL_PARTS = (*SERVER_STEP, "weighting", "top-k", "combine", "clip-norm")

# Adagrad's √v starts ten times as large as the others', so this gives all three one first step.
_ADAPTIVE_LR = {"adam": 0.01, "yogi": 0.01, "adagrad": 0.1}
_BETA1 = 0.9


def server_optimizer(default: str) -> Any:
    help = "How the server applies the combined update."
    return setting(default, help, auto="sgd, unless the algorithm is named after another.")


class PartSettings(Section):
    """An algorithm of the user's own may declare one of these names again. It is then its own."""

    server_optimizer: Literal["sgd", "adam", "yogi", "adagrad"] = server_optimizer("sgd")
    server_lr: float = setting(
        1.0,
        "The server's learning rate.",
        auto="1 with sgd, 0.01 with adam and yogi, and 0.1 with adagrad.",
        gt=0,
    )
    server_momentum: float = setting(
        0.0,
        "The server's momentum: γ of sgd, and β₁ of the others.",
        auto=f"0 with sgd, else {_BETA1}.",
        ge=0,
        lt=1,
    )
    server_beta2: float = setting(0.99, "β₂ of the server's adam and yogi.", ge=0, lt=1)
    server_tau: float = setting(
        1e-6, "τ, which the server's adam, yogi and adagrad add to √v.", gt=0
    )
    weighting: Literal["samples", "equal"] | None = setting(
        None,
        "Whether an update counts by its client's training samples, or all count the same.",
        auto="equal for fedadam, fedyogi, fedadagrad, scaffold and feddyn, else samples.",
    )
    top_k: float = setting(
        0.0,
        "Upload only this share of an update, its largest entries, and add the rest to the "
        "next one. 0: off.",
        ge=0,
        le=1,
    )

    @classmethod
    @cache
    def swaps_a_part(cls, name: str) -> bool:
        """Tell whether the setting is still the one above."""
        field = name.replace("-", "_")
        owner = next(base for base in cls.__mro__ if field in inspect.get_annotations(base))
        return owner.__module__.startswith("strategies.")

    def part_choice(self, name: str) -> Any:
        """Return the setting's value, or what leaves the part alone if it has another meaning."""
        field = name.replace("-", "_")
        if self.swaps_a_part(name):
            return getattr(self, field)
        ours: Any = next(
            b for b in reversed(type(self).__mro__) if field in inspect.get_annotations(b)
        )
        return ours.model_fields[field].default

    @model_validator(mode="before")
    @classmethod
    def _with_the_optimizers_defaults(cls, values: Any) -> Any:
        chosen = values.get("server-optimizer", cls.model_fields["server_optimizer"].default)
        if str(chosen) not in _ADAPTIVE_LR or not cls.swaps_a_part("server-optimizer"):
            return values
        implied = {"server-lr": _ADAPTIVE_LR[chosen], "server-momentum": _BETA1}
        return {name: value for name, value in implied.items() if cls.swaps_a_part(name)} | values

    def unused(self) -> dict[str, str]:
        chosen = self.part_choice("server-optimizer")
        idle = {"sgd": ("server-beta2", "server-tau"), "adagrad": ("server-beta2",)}.get(chosen, ())
        return super().unused() | self.idle_parts(f"server-optimizer is {chosen}", *idle)

    def idle_parts(self, reason: str, *names: str) -> dict[str, str]:
        """Give the `reason` for those of the `names` that swap a part."""
        return {name: reason for name in names if self.swaps_a_part(name)}
