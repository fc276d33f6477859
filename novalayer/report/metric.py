"""One metric of a run: where its values are, which way is better, and how it is written."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from novalayer.results import Run, final_row, metrics_in
from task.objectives import headline

KINDS = ("global", "personal")
_PERCENTAGES = ("accuracy", "balanced_accuracy", "sensitivity", "specificity")
_UP_TO_ONE = ("f1", "auc", "r2", "c_index")
BUILT_IN = (*_PERCENTAGES, *_UP_TO_ONE, "mae", "rmse", "loss")


@dataclass(frozen=True)
class Metric:
    name: str

    @property
    def label(self) -> str:
        """As it is written within a sentence."""
        return headline.label(self.name)

    @property
    def title(self) -> str:
        return self.label[0].upper() + self.label[1:]

    @property
    def sign(self) -> int:
        """1 if higher is better, and -1 if lower is."""
        return 1 if headline.higher_is_better(self.name) else -1

    @property
    def is_percentage(self) -> bool:
        return self.name in _PERCENTAGES

    @property
    def is_up_to_one(self) -> bool:
        return self.name in _UP_TO_ONE

    def at(self, entry: Mapping[str, Any], kind: str = "personal") -> float | None:
        """Return its value in a row, or for one client in a row."""
        metrics = entry.get(f"{kind}_metrics") or {}
        beside = entry.get(f"{kind}_{self.name}") if self.name in ("accuracy", "loss") else None
        value: float | None = metrics.get(self.name, beside)
        return value

    def of(self, run: Run, kind: str = "personal") -> float | None:
        return self.at(final_row(run), kind)

    def by_client(self, run: Run, kind: str = "personal") -> dict[str, float]:
        """Leave out the clients at which it is not defined."""
        row = final_row(run)
        found = {c: self.at(row["clients"][c], kind) for c in row.get("evaluated", ())}
        return {client: value for client, value in found.items() if value is not None}

    def text(self, value: float | None) -> str:
        if value is None:
            return "not defined"
        if self.is_percentage:
            return f"{value:.1%}"
        return f"{value:.3f}" if self.is_up_to_one else four_digits(value)


ACCURACY, LOSS = Metric("accuracy"), Metric("loss")


def four_digits(value: float) -> str:
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e12 else f"{value:#.4g}"


def metrics_of(run: Run) -> list[Metric]:
    """Return the metrics that a run has, the headline first. The loss stands in for none."""
    row = final_row(run)
    entries = [row, *(row["clients"][client] for client in row.get("evaluated", ())[:1])]
    found = {name: None for e in entries for kind in KINDS for name in metrics_in(e, kind)}
    names = dict.fromkeys([*headline.shown(found)[:1], *found])
    if row.get("personal_accuracy") is not None:  # A task's score, beside its own metrics.
        names["accuracy"] = None
    return [Metric(name) for name in names] or [LOSS]


def is_pooled(run: Run) -> bool:
    """Its samples were brought together, so its traffic and its roster say nothing."""
    return run.settings.get("algorithm") == "pooled"


def leading(metrics: list[Metric]) -> list[Metric]:
    """Return the one or two metrics to show where there is little room."""
    beside = headline.shown(dict.fromkeys(metric.name for metric in metrics))[1:]
    return list(dict.fromkeys([metrics[0], *map(Metric, beside)]))
