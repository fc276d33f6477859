"""The suites with many small clients: pfl's own benchmark, and a very large population."""

from pathlib import Path

import numpy as np

from benchmarks.bench import Bench
from benchmarks.contenders import Shares, bare_steps, novalayer, pfl
from benchmarks.peers.common import BATCH_SIZE, RATES

_CLIENTS, _COHORT, _SAMPLES = 1000, 50, 50
_SHORT_ROUNDS, _TURNS = 90, 5
_FEDAVG = {
    "algorithm": "fedavg",
    "clients-per-round": _COHORT,
    "local-epochs": 1,
    "batch-size": BATCH_SIZE,
    "eval-every": 0,
}


def small_cnn(bench: Bench) -> None:
    """pfl's CIFAR-10 benchmark: 50 of 1,000 clients of 50 images, and its CNN as an own class."""
    job, shares = _small_clients(bench, "cifar10", 60_000, "SimpleCnn")
    peer = min(
        bench.run(
            f"pfl, CNN, {processes} x {threads} threads",
            pfl(shares, processes=processes, threads=threads, model="SimpleCnn", cohort=_COHORT),
            3 if processes < bench.cores else None,
        ).median
        for processes, threads in _layouts(bench)
    )
    ours = bench.run("novalayer fedavg, CNN", novalayer(job), bench.rounds + 2).median
    bench.hold("FedAvg / pfl, with the CNN", ours / peer, high=0.7)


def small_mlp(bench: Bench) -> None:
    """The same with a 784-128-10 MLP on Fashion-MNIST, where a round is mostly overhead."""
    job, shares = _small_clients(bench, "fashion-mnist", 70_000, "Mlp")
    contenders = {
        f"pfl, MLP, {processes} x {threads} threads": pfl(
            shares, processes=processes, threads=threads, model="Mlp", cohort=_COHORT
        )
        for processes, threads in sorted(_layouts(bench))
    }
    contenders["novalayer fedavg, MLP"] = novalayer(job)
    contenders["250 bare steps on one core"] = bare_steps(shares, "Mlp", _COHORT)
    # A run lasts a few seconds, in which a shared machine may be slow. So they take turns.
    turns = [
        [bench.run(name, each, _SHORT_ROUNDS).median_of_tens for name, each in contenders.items()]
        for _ in range(_TURNS)
    ]
    *peers, ours, bare = np.median(turns, axis=0)
    print(f"  a round takes {ours:.3f} s, pfl's {min(peers):.3f}, the steps {bare:.3f}")
    bench.hold("FedAvg / pfl, with the MLP", ours / min(peers), high=1.0)
    bench.hold("FedAvg / the bare steps", ours / bare, high=1.5)


def population(bench: Bench) -> None:
    """100,000 clients of 20 generated samples against 1,000, with 50 in each round."""
    few, many = (
        bench.run(
            f"novalayer fedavg, {clients:,} clients",
            novalayer(_FEDAVG | _generated(bench.scratch, clients)),
            _SHORT_ROUNDS + 30,
        )
        for clients in (1000, 100_000)
    )
    print(
        f"  a round takes {many.median_of_tens:.3f} s and {few.median_of_tens:.3f} s, and the "
        f"first ends after {many.start_up + many.rounds[0]:.1f} s"
    )
    bench.hold("start-up with 100,000 clients, in seconds", many.start_up, high=30)
    bench.hold("its peak memory, in GB", max(many.memory_by_round) / 1e9, high=3)
    ratio = many.median_of_tens / few.median_of_tens
    bench.hold("a round with 100,000 / 1,000 clients", ratio, high=1.2)


def _layouts(bench: Bench) -> set[tuple[int, int]]:
    """Return pfl's processes and threads."""
    return {(1, bench.cores), (bench.cores, 1)}


def _small_clients(
    bench: Bench, dataset: str, size: int, model: str
) -> tuple[dict[str, object], Shares]:
    """Return our job, and the same clients for the peers. Each holds out all but 50 samples."""
    held_out = 1 - _SAMPLES * _CLIENTS / size
    data = bench.data(dataset, _CLIENTS) | {"partition": "iid", "test-fraction": held_out}
    own = {
        "model": f"{Path(__file__).parents[1]}/peers/small_clients.py:{model}",
        "lr": RATES[model],
    }
    return data | own | _FEDAVG, Shares.write(bench.scratch, data)


def _generated(folder: Path, clients: int) -> dict[str, object]:
    """Write samples of 16 numbers in two classes, and return the settings that read them."""
    inputs = np.random.default_rng(0).standard_normal((20 * clients, 16), np.float32)
    path = folder / f"generated-{clients}.npz"
    np.savez(path, x=inputs, y=(inputs[:, :4].sum(axis=1) > 0).astype(np.int64))
    return {"dataset": path, "clients": clients, "partition": "iid", "model": "mlp"}
