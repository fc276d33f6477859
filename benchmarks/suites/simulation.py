"""The suites with a few large clients, and those for start-up, memory and loading."""

import statistics
from collections.abc import Callable
from pathlib import Path

from benchmarks.bench import MEGABYTE, Bench
from benchmarks.contenders import (
    Shares,
    novalayer,
    pfl,
    plain_flayer,
    plain_loop,
    stock_flower,
    whole_command,
)
from benchmarks.measure import Contender
from benchmarks.peers.common import RATES
from benchmarks.suites.loading import (
    IMAGE_SIDE,
    cost_of_command,
    cost_of_loading,
    write_images,
    write_table,
)
from strategies.run_settings import RunSettings

_REPEATS = 3


def start(bench: Bench) -> None:
    """The time to the first round against a stock Flower app's, and the default job as a whole."""
    data = bench.data("fashion-mnist", 20)
    shares = Shares.write(bench.scratch, data)  # This also fills our cache.
    contenders = {
        "idle stock Flower": stock_flower(shares, workers=bench.cores, threads=1, idle=True),
        "novalayer, one step": novalayer(data | {"algorithm": "fedavg", "local-steps": 1}),
    }
    trials = [
        [bench.run(f"{name}, try {n + 1}", contender, 2) for name, contender in contenders.items()]
        for n in range(_REPEATS)
    ]
    begun, ended = [], []
    for found in zip(*trials, strict=True):
        begun.append(statistics.median(one.start_up for one in found))
        ended.append(statistics.median(one.start_up + one.rounds[0] for one in found))
    bench.hold("start-up / stock Flower's", begun[1] / begun[0], high=1.0)
    # Both begin the first round while their workers still import torch.
    print(
        f"  the first round ends after {ended[1]:.1f} s, and stock Flower's after {ended[0]:.1f} s"
    )

    times = [whole_command(["run"], bench.scratch / f"job-{n}") for n in range(_REPEATS)]
    print(f"  the default job takes {statistics.median(times):.1f} s")


def script(bench: Bench) -> None:
    """The default job with workers = 0, from start to exit, against a plain PyTorch script."""
    shares, rounds = Shares.write(bench.scratch, {}), RunSettings.resolve({}).job.rounds
    trials = [
        (
            plain_flayer(shares, rounds),
            whole_command(["run", "--workers", 0], bench.scratch / f"in-process-{n}"),
        )
        for n in range(_REPEATS)
    ]
    plain, ours = map(statistics.median, zip(*trials, strict=True))
    print(f"  {ours:.1f} s, and {plain:.1f} s as a plain script")
    bench.hold("the default job with workers = 0 / a plain script", ours / plain, high=1.3)


def comparison(bench: Bench) -> None:
    """8 algorithms and 3 seeds on the digits, in one comparison and as separate runs."""
    algorithms = "fednova,flayer,fedavg,fedprox,fedavg-ft,fedper,ditto,local"
    warm, apart = bench.scratch / "warm", bench.scratch / "apart"
    command = ["compare", "--algorithms", algorithms, "--seeds", _REPEATS, "--tune", "none"]
    together = whole_command([*command, "--rounds", 10], warm)
    apart.mkdir()
    separately = sum(
        whole_command(
            ["run", "--algorithm", name, "--seed", seed, "--rounds", 10],
            apart / f"{name}-seed{seed}",
        )
        for name in algorithms.split(",")
        for seed in range(_REPEATS)
    )
    print(f"  {together:.0f} s, and {separately:.0f} s as separate runs")
    models = [*apart.glob("*/model.safetensors"), *apart.glob("*/clients/*/personal.*")]
    same = sum(
        path.read_bytes() == (warm / "runs" / path.relative_to(apart)).read_bytes()
        for path in models
    )
    bench.hold(f"the share of {len(models)} models with the same bytes", same / len(models), low=1)


def personal(bench: Bench) -> None:
    """FLAYER, with its evaluation, against a plain loop's FedAvg training."""
    data = bench.data("fashion-mnist", 20)
    plain = bench.run(
        "plain loop", plain_loop(Shares.write(bench.scratch, data), "cnn", bench.cores)
    )
    ours = bench.run("novalayer flayer, with evaluation", novalayer(data))
    bench.hold("FLAYER / plain loop", ours.median / plain.median, high=0.40)


def peers(bench: Bench) -> None:
    """FedAvg, with our CNN and with a user's own, against a stock Flower app and pfl."""
    data, cores = bench.data("fashion-mnist", 20), bench.cores
    shares, job = Shares.write(bench.scratch, data), data | {"eval-every": 0, "lr": RATES["cnn"]}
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
    model = {"model": f"{Path(__file__).parents[1]}/peers/own_cnn.py:Net", "batch-size": 10}
    own = bench.run("novalayer fedavg, own CNN", novalayer(job | model | {"algorithm": "fedavg"}))
    peer = best("pfl", lambda n, threads: pfl(shares, processes=n, threads=threads))
    bench.hold("stock Flower / FedAvg", stock / ours, low=1.5)
    bench.hold("FedAvg / pfl", ours / peer, high=1.0)
    bench.hold("stock Flower / FedAvg with an own CNN", stock / own.median, low=1.3)
    bench.hold("pfl / FedAvg with an own CNN", peer / own.median, low=1.3)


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
    shares, job = (
        Shares.write(bench.scratch, data),
        data | {"eval-every": 0, "lr": RATES["fasttext"]},
    )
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
        print(f"  the server's peak: {peaks[-1] / MEGABYTE:.0f} MB")
    bench.hold("server's peak, 100 / 10 clients", peaks[1] / peaks[0], high=1.25)


def scale(bench: Bench) -> None:
    """Many clients, of which 50 take one step in each round, against an idle Flower app."""
    nobody = Shares(bench.scratch, 1000)
    contender = stock_flower(nobody, workers=bench.cores, threads=1, fraction=0.05, idle=True)
    idle = bench.run("idle Flower, 1,000 clients", contender, 20)
    found = {}
    for name, clients in (("fedavg", 1000), ("fedavg", 10_000), ("flayer", 10_000)):
        job = bench.data("fashion-mnist", clients) | {"algorithm": name, "eval-every": 0}
        contender = novalayer(job | {"clients-per-round": 50, "local-steps": 1})
        ours = found[name, clients] = bench.run(
            f"novalayer {name}, {clients:,} clients", contender, 60
        )
        early, late = (statistics.mean(ours.memory_by_round[i : i + 24]) for i in (12, 36))
        bench.hold("memory, rounds 37-60 / 13-36", late / early, high=1.05)
    few, many = found["fedavg", 1000], found["fedavg", 10_000]
    bench.hold("FedAvg / idle Flower", few.median / idle.median, high=1.0)
    bench.hold("FedAvg, 10,000 / 1,000 clients", many.median / few.median, high=1.3)
    bench.hold("start-up with 10,000 clients, in seconds", many.start_up, high=60)


def loading(bench: Bench) -> None:
    """The memory to read a table, and that of a whole run on image folders of two sizes."""
    table = write_table(bench.scratch / "table.csv", 600_000)
    size, (seconds, grown) = table.stat().st_size, cost_of_loading(table)
    print(f"a table of {size / MEGABYTE:.0f} MB: {seconds:.1f} s, {grown / MEGABYTE:.0f} MB")
    bench.hold("memory to read a table / its file's size", grown / size, high=4.0)

    job = ["run", "--algorithm", "fedavg", "--model", "linear", "--image-size", IMAGE_SIDE]
    job += ["--clients", 4, "--partition", "iid", "--rounds", 1]
    peaks = []
    for count in (5_000, 50_000):  # Both are read as needed.
        folder = write_images(bench.scratch / f"images-{count}", count)
        seconds, peak = cost_of_command([*job, "--dataset", folder], folder.with_suffix(".run"))
        pixels = f"{count * 3 * IMAGE_SIDE**2 / MEGABYTE:.0f} MB of pixels"
        print(f"a run on {count:,} images, {pixels}: {seconds:.0f} s, {peak / MEGABYTE:.0f} MB")
        peaks.append(peak)
    bench.hold("a run's peak, 50,000 / 5,000 images", peaks[1] / peaks[0], high=1.2)
