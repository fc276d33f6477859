"""Chooses each built-in algorithm's default learning rate for a named data set and a model.

    python scripts/tune_rates.py fashion-mnist cnn mlp linear

It writes its choices to task/config/tuned_rates.toml as it goes, and reads no test score.
docs/reference/results.md has the method.
"""

import math
import tomllib
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from functools import cache, partial
from io import StringIO
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, NamedTuple

import filelock
import tomli_w
import typer

from novalayer import load_run
from novalayer.simulate.runs import start_simulation
from novalayer.simulate.simulator import Simulator
from strategies.registry import ALGORITHMS
from strategies.runtime.failures import DivergedError
from task.common import SettingsError
from task.common.storage import write_atomically
from task.config.presets import TUNED_RATES_FILE, presets_for

HEADER = "# Written by scripts/tune_rates.py: the default lr, by data set, model and algorithm.\n\n"
UP, DOWN = (3, 10, 30, 100), (0.3, 0.1, 0.03)
"""The rates that may be tried, as multiples of the untuned one."""
_TRIAL = {"seed": 1000, "validation-fraction": 0.2, "eval-every": 0, "workers": 0}
# A whole default job takes minutes, and each model needs about seventy trials.
_SMALL_JOB = {"max-samples": 8000, "clients": 5, "rounds": 5}
# The digits are few, and after five rounds fastText's global model is still at chance.
_JOBS = {"digits": {"rounds": 20}, "ag-news": _SMALL_JOB | {"rounds": 20}}


class Score(NamedTuple):
    """A trial's result on its validation samples."""

    accuracy: float
    samples: int

    def beats(self, other: "Score") -> bool:
        """Tell whether it leads by more than the standard error of the other's accuracy."""
        error = math.sqrt(other.accuracy * (1 - other.accuracy) / other.samples)
        return self.accuracy > other.accuracy + error


DIVERGED = Score(0.0, 1)


def choose_rate(
    untuned: float, score_of: Callable[[float], Score], up: Sequence[float] = UP
) -> float:
    """Search below and above the `untuned` rate for as long as each step is a clear gain.

    `up` holds the multiples to try above it. A short trial favours high rates, so a higher rate
    must clearly beat the best lower one. The rate one step higher still must also train: it must
    keep half of the accuracy, and not be clearly worse than the untuned rate.
    """
    score_of = cache(score_of)
    above, below = ([float(f"{f * untuned:.2g}") for f in factors] for factors in (up, DOWN))
    low = high = untuned
    for rate in below:
        if score_of(low) != DIVERGED and not score_of(rate).beats(score_of(low)):
            break
        low = rate
    for rate, next_rate in pairwise(above):
        if not score_of(rate).beats(score_of(high)):
            break
        beyond = score_of(next_rate)
        if score_of(untuned).beats(beyond) or beyond.accuracy < score_of(rate).accuracy / 2:
            break
        high = rate
    return high if score_of(high).beats(score_of(low)) else low


def trial_settings(dataset: str, model: str, algorithm: str) -> dict[str, object]:
    """Return the job in which this algorithm's rates are compared."""
    job = _TRIAL | _JOBS.get(dataset, _SMALL_JOB)
    if algorithm == "fedbuff":  # Its round is one buffer, which holds half of the clients.
        job["rounds"] *= 2
    return job | {"dataset": dataset, "model": model, "algorithm": algorithm}


def run_trial(simulator: Simulator, settings: dict[str, object], rate: float) -> Score:
    """Score the models that the clients would use: their personal ones, or else the global one."""
    with TemporaryDirectory() as folder:
        try:
            with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
                path = start_simulation(
                    settings | {"lr": rate}, Path(folder, "run"), simulator
                ).path
        except DivergedError:
            print(f"  {rate:g}: diverged", flush=True)
            return DIVERGED
        row = load_run(path).metrics[-1]
    print(f"  {rate:g}: accuracy {row['personal_accuracy']:.4f}", flush=True)
    return Score(row["personal_accuracy"], row["test_samples"])


def record(table: Path, dataset: str, model: str, algorithm: str, rate: float) -> None:
    """Put one rate into the table, which another search may be writing to as well."""
    with filelock.FileLock(table.with_suffix(".lock")):
        rates = tomllib.loads(table.read_text()) if table.exists() else {}
        rates.setdefault(dataset, {}).setdefault(model, {})[algorithm] = rate
        ordered = {name: dict(sorted(rates[name].items())) for name in sorted(rates)}
        write_atomically(table, (HEADER + tomli_w.dumps(ordered)).encode())


def main(
    dataset: str,
    models: list[str],
    algorithms: Annotated[str, typer.Option(help="Only these.")] = ",".join(ALGORITHMS),
    data_dir: Annotated[str, typer.Option(help="Where the data set is.")] = "~/.cache/novalayer",
    table: Annotated[Path, typer.Option(help="The file to write to.")] = TUNED_RATES_FILE,
) -> None:
    """Tune the rate of each algorithm with each of the models, in this process."""
    source = {} if dataset == "digits" else {"data-dir": data_dir}  # scikit-learn has the digits.
    with Simulator(many=True, reports=False) as simulator:
        for model in models:
            untuned = float(str(presets_for(dataset, model, with_momentum=False)["lr"]))
            # ResNet-18's trials are slow, and its untuned rate is already too high for most.
            up = () if model == "resnet18" else UP
            for algorithm in algorithms.split(","):
                print(f"{algorithm} with {model} on {dataset}", flush=True)
                settings = trial_settings(dataset, model, algorithm) | source
                try:
                    rate = choose_rate(untuned, partial(run_trial, simulator, settings), up)
                except SettingsError as refusal:  # Such as FedRep's, of a model that is all head.
                    print(f"  left out: {refusal}", flush=True)
                    continue
                print(f"  chosen: {rate:g}", flush=True)
                record(table, dataset, model, algorithm, rate)


if __name__ == "__main__":
    typer.run(main)
