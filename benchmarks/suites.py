"""The comparisons. Each measures its contenders in turn, and holds their ratios to the targets."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.contenders import Shares, novalayer, pfl, plain_loop, stock_flower
from benchmarks.measure import Contender, Measurement, measure

_MEGABYTE = 1e6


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
        sent = f"{found.bytes_per_round / _MEGABYTE:.0f} MB" if found.bytes_per_round else "none"
        print(
            f"{name:<46} {found.median:6.2f} s a round "
            f"({min(found.steady):.2f} to {max(found.steady):.2f}), "
            f"start-up {found.start_up:.0f} s, "
            f"peak {max(found.memory_by_round) / _MEGABYTE:.0f} MB, sent {sent}",
            flush=True,
        )
        return found

    def hold(self, claim: str, ratio: float, low: float = 0.0, high: float | None = None) -> None:
        met = ratio >= low if high is None else ratio <= high
        target = f"at least {low:g}" if high is None else f"at most {high:g}"
        print(f"  {claim}: {ratio:.3f} (target {target}: {'met' if met else 'MISSED'})", flush=True)
        self.missed += [] if met else [claim]


def personal(bench: Bench) -> None:
    """FLAYER, with its evaluation, against a plain loop's FedAvg training."""
    data = bench.data("fashion-mnist", 20)
    plain = bench.run(
        "plain loop", plain_loop(Shares.write(bench.scratch, data), "cnn", bench.cores)
    )
    ours = bench.run("novalayer flayer, with evaluation", novalayer(data))
    bench.hold("FLAYER / plain loop", ours.median / plain.median, high=0.55)


def peers(bench: Bench) -> None:
    """FedAvg against a stock Flower app and pfl."""
    data, cores = bench.data("fashion-mnist", 20), bench.cores
    shares, job = Shares.write(bench.scratch, data), data | {"eval-every": 0}
    layouts = dict.fromkeys([(1, cores), (cores, 1)])

    def best(name: str, start: Callable[[int, int], Contender]) -> float:
        """A layout of one process is rarely the best, and gets only a short trial."""
        return min(
            bench.run(
                f"{name}, {n} x {threads} threads", start(n, threads), 2 if n < cores else None
            ).median
            for n, threads in layouts
        )

    stock = best(
        "stock Flower", lambda n, threads: stock_flower(shares, workers=n, threads=threads)
    )
    ours = bench.run("novalayer fedavg", novalayer(job | {"algorithm": "fedavg"})).median
    peer = best("pfl", lambda n, threads: pfl(shares, processes=n, threads=threads))
    bench.hold("stock Flower / FedAvg", stock / ours, low=1.5)
    bench.hold("FedAvg / pfl", ours / peer, high=1.0)


def exchange(bench: Bench) -> None:
    """The cost of FedNova's second exchange. On equal shares it computes what FedAvg does."""
    job = bench.data("fashion-mnist", 20) | {"partition": "iid", "eval-every": 0}
    ours, _ = (
        bench.run(f"novalayer {name}, whole rounds", novalayer(job | {"algorithm": name})).median
        for name in ("fedavg", "fednova")
    )
    # Whole rounds vary by more than this difference, so it is taken from rounds of one step.
    one, two = (
        bench.run(
            f"novalayer {name}, one step",
            novalayer(job | {"algorithm": name, "local-steps": 1}),
            16,
        ).median
        for name in ("fedavg", "fednova")
    )
    bench.hold("FedNova's second exchange / a FedAvg round", (two - one) / ours, high=0.05)


def text(bench: Bench) -> None:
    """fastText on AG News against a plain loop."""
    data = bench.data("ag-news", 20)
    shares, job = Shares.write(bench.scratch, data), data | {"eval-every": 0}
    plain = bench.run("plain loop, fastText", plain_loop(shares, "fasttext", bench.cores))
    ours = bench.run("novalayer fedavg, fastText", novalayer(job | {"algorithm": "fedavg"}), 8)
    bench.hold("plain loop / fastText", plain.median / ours.median, low=5.0)


def memory(bench: Bench) -> None:
    """The server's memory with ResNet-18, at 10 and at 100 clients a round."""
    job = bench.data("fashion-mnist", 100) | {"algorithm": "fedavg", "model": "resnet18"}
    job |= {"max-samples": 4000, "partition": "iid", "local-steps": 1, "eval-every": 0}
    peaks = []
    for count in (10, 100):
        contender = novalayer(job | {"clients-per-round": count})
        peaks.append(bench.run(f"ResNet-18, {count} clients a round", contender, 3).server_memory)
        print(f"  the server's peak: {peaks[-1] / _MEGABYTE:.0f} MB")
    bench.hold("server's peak, 100 / 10 clients", peaks[1] / peaks[0], high=1.25)


def scale(bench: Bench) -> None:
    """1,000 clients, of which 50 take one step in each round, against an idle Flower app."""
    nobody = Shares(bench.scratch, 1000)
    contender = stock_flower(nobody, workers=bench.cores, threads=1, fraction=0.05, idle=True)
    idle = bench.run("idle Flower, 1,000 clients", contender, 20)
    job = bench.data("fashion-mnist", 1000) | {"fraction": 0.05, "local-steps": 1, "eval-every": 0}
    for name in ("fedavg", "flayer"):
        contender = novalayer(job | {"algorithm": name})
        ours = bench.run(f"novalayer {name}, 1,000 clients", contender, 20)
        early, late = (statistics.mean(ours.memory_by_round[i : i + 8]) for i in (4, 12))
        if name == "fedavg":  # FLAYER's head epoch is work, and not overhead.
            bench.hold("FedAvg / idle Flower", ours.median / idle.median, high=1.25)
        bench.hold(f"{name}'s memory, rounds 13-20 / 5-12", late / early, high=1.05)


SUITES: dict[str, Callable[[Bench], None]] = {
    suite.__name__: suite for suite in (personal, peers, exchange, text, memory, scale)
}
