"""The settings for secure sums, differential privacy and sites that lie."""

from typing import Literal

from strategies.settings.parts import PartSettings
from strategies.settings.schema import setting

FEWEST_MEMBERS, MOST_MEMBERS = 2, 200
SECURE_SUM = "secure-sum"


class PrivacySettings(PartSettings):
    combine: Literal["mean", "secure-sum", "trimmed-mean", "median"] = setting(
        "mean",
        "secure-sum gives the mean without showing the server any one update. trimmed-mean and "
        "median withstand clients that lie.",
        auto="secure-sum across sites, unless the run needs single updates; else mean.",
    )
    trim: float = setting(
        0.2, "The share of the updates that trimmed-mean leaves out at each end.", gt=0, lt=0.5
    )
    clip_norm: float = setting(0.0, "Scale a longer update down to this L2 norm. 0: off.", ge=0)
    max_sum_norm: float = setting(
        1000.0, "A round whose secure sum gives a longer mean update is skipped.", gt=0
    )
    secure_scores: bool = setting(
        False, "With a secure sum: no client tells its own scores or training loss."
    )
    dp_epsilon: float = setting(
        0.0,
        "Train by DP-SGD, with the noise that spends this ε by the last round. 0: off.",
        ge=0,
        le=100,
    )
    dp_delta: float = setting(
        1e-5, "The δ of that ε. Keep it below 1 / the people at a client.", ge=1e-12, lt=1
    )
    dp_clip: float = setting(
        1.0, "The L2 norm that each person's gradient is clipped to.", ge=1e-6, le=1e6
    )

    @property
    def sums_securely(self) -> bool:
        return bool(self.part_choice("combine") == SECURE_SUM)

    @property
    def sums_scores(self) -> bool:
        return self.sums_securely and bool(self.part_choice("secure-scores"))

    @property
    def is_private(self) -> bool:
        return bool(self.part_choice("dp-epsilon"))

    def unused(self) -> dict[str, str]:
        combine, idle = self.part_choice("combine"), super().unused()
        why = f"combine is {combine}"
        if combine != "trimmed-mean":
            idle |= self.idle_parts(why, "trim")
        if not self.sums_securely:
            idle |= self.idle_parts(why, "max-sum-norm", "secure-scores")
        elif self.part_choice("clip-norm"):
            idle |= self.idle_parts("clip-norm bounds the sum", "max-sum-norm")
        if combine in ("trimmed-mean", "median"):
            idle |= self.idle_parts(f"{why}, which is unweighted", "weighting")
        if not self.is_private:
            idle |= self.idle_parts("dp-epsilon is 0", "dp-delta", "dp-clip")
        return idle
