"""The settings that swap a part of any algorithm: server step, weighting, combining and privacy."""

from functools import partial
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from task.config.declarations import Declaration, Section, flat_name, setting

SECURE_SUM = "secure-sum"
FEWEST_MEMBERS, MOST_MEMBERS = 2, 200
"""The limits on the clients of one secure sum."""

SERVER_STEP = ("server-optimizer", "server-lr", "server-momentum", "server-beta2", "server-tau")
ALL_PARTS = (*SERVER_STEP, "weighting", "top-k", "combine", "clip-norm")
"""The settings that have a use only where the server combines updates."""

# Adagrad's √v starts ten times as large as the others', so this gives all three one first step.
_ADAPTIVE_LR = {"adam": 0.01, "yogi": 0.01, "adagrad": 0.1}
_BETA1 = 0.9

_part_setting = partial(setting, swaps_part=True)


def server_optimizer(default: str) -> Any:
    """Declare the built-in server-optimizer, for an algorithm that has another default."""
    help = "How the server applies the combined update."
    return _part_setting(default, help, auto="sgd, unless the algorithm is named after another.")


class PartSettings(Section):
    """The settings that replace one of an algorithm's built-in parts.

    A user's subclass may declare one of these names again. The setting is then theirs alone, and
    swaps nothing. So the engine reads these settings from `built_in`.

    Examples:
        >>> class Own(PartSettings):
        ...     top_k: int = 5
        >>> settings = Own.parse({"top-k": 9, "server-lr": 0.5})
        >>> settings.top_k, settings.built_in.top_k, settings.built_in.server_lr
        (9, 0.0, 0.5)
    """

    own_names: ClassVar[frozenset[str]] = frozenset()
    """The hyphenated names of the part settings to which a subclass has given another meaning."""

    server_optimizer: Literal["sgd", "adam", "yogi", "adagrad"] = server_optimizer("sgd")
    server_lr: float = _part_setting(
        1.0,
        "The server's learning rate.",
        auto="1 with sgd. Unless a lower one is tuned, 0.01 with adam and yogi, 0.1 with adagrad.",
        gt=0,
    )
    server_momentum: float = _part_setting(
        0.0,
        "The server's momentum: γ of sgd, and β₁ of the others.",
        auto=f"0 with sgd, else {_BETA1}.",
        ge=0,
        lt=1,
    )
    server_beta2: float = _part_setting(0.99, "β₂ of the server's adam and yogi.", ge=0, lt=1)
    server_tau: float = _part_setting(
        1e-6, "τ, which the server's adam, yogi and adagrad add to √v.", gt=0
    )
    weighting: Literal["samples", "equal"] | None = _part_setting(
        None,
        "Whether an update counts by its client's training samples, or all count the same.",
        auto="equal for fedadam, fedyogi, fedadagrad, scaffold, feddyn and fedbuff, else samples.",
    )
    top_k: float = _part_setting(
        0.0,
        "Upload only this share of an update, its largest entries, and add the rest to the "
        "next one. 0: off.",
        ge=0,
        le=1,
    )
    combine: Literal["mean", "secure-sum", "trimmed-mean", "median"] = _part_setting(
        "mean",
        "How updates are combined. secure-sum gives the mean without showing the server any one "
        "update. trimmed-mean and median withstand clients that lie.",
        auto="secure-sum across sites, unless the run needs single updates; else mean.",
    )
    trim: float = _part_setting(
        0.2, "The share of the updates that trimmed-mean leaves out at each end.", gt=0, lt=0.5
    )
    clip_norm: float = _part_setting(
        0.0, "Scale a longer update down to this L2 norm. 0: off.", ge=0
    )
    max_sum_norm: float = _part_setting(
        1000.0, "A round whose secure sum gives a longer mean update is skipped.", gt=0
    )
    secure_scores: bool = _part_setting(
        False, "With a secure sum: no client tells its own scores or training loss."
    )
    dp_epsilon: float = _part_setting(
        0.0,
        "Differential privacy: train by DP-SGD, with the noise that spends this ε by the last "
        "round. 0: off.",
        ge=0,
        le=100,
    )
    dp_delta: float = _part_setting(
        1e-5, "The δ of that ε. Keep it below 1 / the people at a client.", ge=1e-12, lt=1
    )
    dp_clip: float = _part_setting(
        1.0, "The L2 norm that each person's gradient is clipped to.", ge=1e-6, le=1e6
    )

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        super().__pydantic_init_subclass__(**options)
        declared = (
            Declaration.of(name, cls.model_fields[name]) for name in PartSettings.model_fields
        )
        cls.own_names = frozenset(each.name for each in declared if not each.swaps_part)

    @model_validator(mode="before")
    @classmethod
    def _add_server_optimizers_defaults(cls, values: Any) -> Any:
        chosen = values.get("server-optimizer", cls.model_fields["server_optimizer"].default)
        if str(chosen) not in _ADAPTIVE_LR or "server-optimizer" in cls.own_names:
            return values
        implied = {"server-lr": _ADAPTIVE_LR[chosen], "server-momentum": _BETA1}
        return {name: implied[name] for name in implied.keys() - cls.own_names} | values

    @property
    def built_in(self) -> Self:
        """These settings as the engine reads them: each of `own_names` at its built-in default."""
        if not self.own_names:
            return self
        fields = PartSettings.model_fields
        own = (name for name in fields if flat_name(name) in self.own_names)
        return self.model_copy(update={name: fields[name].default for name in own})

    @property
    def sums_securely(self) -> bool:
        """Whether updates reach the server only in a secure sum."""
        return self.built_in.combine == SECURE_SUM

    @property
    def sums_scores(self) -> bool:
        """Whether scores and training losses also reach it only in a secure sum."""
        return self.sums_securely and self.built_in.secure_scores

    @property
    def uses_dp(self) -> bool:
        """Whether clients train with differential privacy."""
        return self.built_in.dp_epsilon > 0

    def unused(self) -> dict[str, str]:
        parts, unused = self.built_in, super().unused()
        optimizer = f"server-optimizer is {parts.server_optimizer}"
        combine = f"combine is {parts.combine}"
        if parts.server_optimizer in ("sgd", "adagrad"):
            unused |= self.unused_parts(optimizer, "server-beta2")
        if parts.server_optimizer == "sgd":
            unused |= self.unused_parts(optimizer, "server-tau")
        if parts.combine != "trimmed-mean":
            unused |= self.unused_parts(combine, "trim")
        if not self.sums_securely:
            unused |= self.unused_parts(combine, "max-sum-norm", "secure-scores")
        elif parts.clip_norm:
            unused |= self.unused_parts("clip-norm bounds the sum", "max-sum-norm")
        if parts.combine in ("trimmed-mean", "median"):
            unused |= self.unused_parts(f"{combine}, which is unweighted", "weighting")
        if not self.uses_dp:
            unused |= self.unused_parts("dp-epsilon is 0", "dp-delta", "dp-clip")
        return unused

    def unused_parts(self, reason: str, *names: str) -> dict[str, str]:
        """Return entries of `unused` for these part settings, but for those in `own_names`."""
        return {name: reason for name in names if name not in self.own_names}
