"""Measures a suite's contenders, prints their figures, and holds their ratios to the targets."""

from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.measure import Contender, Measurement, measure

MEGABYTE = 1e6


@dataclass
class Bench:
    data_dir: Path
    scratch: Path
    cores: int
    rounds: int
    measured: dict[str, Measurement] = field(default_factory=dict)
    missed: list[str] = field(default_factory=list)

    def data(self, dataset: str, clients: int) -> dict[str, object]:
        return {"dataset": dataset, "data-dir": str(self.data_dir), "clients": clients}

    def run(self, name: str, contender: Contender, rounds: int | None = None) -> Measurement:
        found = self.measured[name] = measure(contender, rounds or self.rounds)
        sent = f"{found.bytes_per_round / MEGABYTE:.0f} MB" if found.bytes_per_round else "none"
        print(
            f"{name:<46} {found.median:6.2f} s a round "
            f"({min(found.steady):.2f} to {max(found.steady):.2f}), "
            f"start-up {found.start_up:.1f} s, "
            f"peak {max(found.memory_by_round) / MEGABYTE:.0f} MB, sent {sent}",
            flush=True,
        )
        return found

    def hold(self, claim: str, ratio: float, low: float = 0.0, high: float | None = None) -> None:
        met = meets(claim, ratio, low, high)
        self.missed += [] if met else [claim]


def meets(claim: str, ratio: float, low: float = 0.0, high: float | None = None) -> bool:
    """Print a figure beside its target."""
    met = ratio >= low if high is None else ratio <= high
    target = f"at least {low:g}" if high is None else f"at most {high:g}"
    print(f"  {claim}: {ratio:.3f} (target {target}: {'met' if met else 'MISSED'})", flush=True)
    return met
