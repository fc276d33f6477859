"""Chooses each built-in algorithm's default learning rates for a named data set and a model.

    python scripts/tune_rates.py fashion-mnist cnn mlp linear

It writes its choices to task/config/tuned_rates.toml as it goes, and reads no test score.
docs/reference/results.md has the method.
"""

import math
import tomllib
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, NamedTuple

import filelock
import tomli_w
import typer
from torch import nn

from novalayer import load_run
from novalayer.simulate.runs import start_simulation
from novalayer.simulate.simulator import Simulator
from strategies.registry import ALGORITHMS
from strategies.run_settings import RunSettings
from strategies.runtime.failures import DivergedError
from task.common import SettingsError
from task.common.storage import write_atomically
from task.config.presets import TUNED_RATES_FILE, presets_for
from task.models.builtin import vgg11

HEADER = "# Written by scripts/tune_rates.py: rates by setting, data set, model and algorithm.\n\n"
UP, DOWN = (3, 10, 30, 100), (0.3, 0.1, 0.03)
"""The rates that may be tried, as multiples of the untuned one."""
_TRIAL = {"seed": 1000, "validation-fraction": 0.2, "eval-every": 0, "workers": 0}
# A whole default job takes minutes, and each model needs about seventy trials.
_SMALL_JOB = {"max-samples": 8000, "clients": 5, "rounds": 5}
# The digits are few, and after five rounds fastText's global model is still at chance.
_JOBS = {"digits": {"rounds": 20}, "ag-news": _SMALL_JOB | {"rounds": 20}}
# These models are searched only downwards: trials are slow, and the papers' rates are already high.
_DEEP_MODELS = ("resnet18", "vgg11")
# VGG-11 stays at chance for about ten rounds, and thirty take over 20 minutes at its full width.
_VGG_JOB = {"model": f"{__file__}:narrow_vgg11", "rounds": 30}
_VGG_NARROWING = 4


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
    job: dict[str, Any] = {**_TRIAL, **_JOBS.get(dataset, _SMALL_JOB), "model": model}
    if (dataset, model) == ("digits", "resnet18"):  # Twenty rounds would take two core-hours.
        job["rounds"] = 10
    if model == "vgg11":  # The presets of `vgg11` do not apply to a model of another name.
        presets = presets_for(dataset, model, with_momentum=False)
        job |= _VGG_JOB | {name: presets[name] for name in ("batch-size", "weight-decay")}
    if algorithm == "fedbuff":  # Its round is one buffer, which holds half of the clients.
        job["rounds"] *= 2
    return job | {"dataset": dataset, "algorithm": algorithm}


def narrow_vgg11(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """Build VGG-11 at a quarter of its width, which stands in for it in the trials."""
    return vgg11(input_shape, num_classes, units=512 // _VGG_NARROWING)


def untuned_rates(dataset: str, model: str, algorithm: str) -> dict[str, float]:
    """Return the rates to tune, in the order of their searches, each with its starting point."""
    training = RunSettings.resolve({"algorithm": algorithm}, tuned_rate=False).training
    lr = float(str(presets_for(dataset, model, with_momentum=False)["lr"]))
    if training.server_optimizer == "sgd":
        return {"lr": lr}
    # The global model takes its BatchNorm statistics from the clients' models. They fit it only if
    # the clients move about as far as the server does.
    return {"server-lr": training.server_lr, "lr": 0.003 if model == "resnet18" else lr}


def choose_rates(
    untuned: dict[str, float], score_of: Callable[[dict[str, float]], Score], up: Sequence[float]
) -> dict[str, float]:
    """Search for one rate after the other. Only `lr` may go up, by the multiples in `up`."""
    chosen = dict(untuned)
    scores: dict[tuple[float, ...], Score] = {}

    def score_with(name: str, rate: float) -> Score:
        rates = chosen | {name: rate}
        if (key := tuple(rates.values())) not in scores:
            scores[key] = score_of(rates)
        return scores[key]

    for name, rate in untuned.items():
        chosen[name] = choose_rate(rate, partial(score_with, name), up if name == "lr" else ())
    return chosen


def at_full_width(model: str, rates: dict[str, float]) -> dict[str, float]:
    """Return the rates for the model itself, given those that its trials chose.

    An adaptive step changes a layer's output in proportion to the layer's width (Yang et al.,
    NeurIPS 2021). VGG-11 diverges at the `server-lr` that is best for its narrow stand-in.
    """
    if model == "vgg11" and "server-lr" in rates:
        return rates | {"server-lr": rates["server-lr"] / _VGG_NARROWING}
    return rates


def run_trial(simulator: Simulator, settings: dict[str, object], rates: dict[str, float]) -> Score:
    """Score the models that the clients would use: their personal ones, or else the global one."""
    with TemporaryDirectory() as folder:
        try:
            with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
                path = start_simulation(settings | rates, Path(folder, "run"), simulator).path
        except DivergedError:
            print(f"  {rates}: diverged", flush=True)
            return DIVERGED
        row = load_run(path).metrics[-1]
    print(f"  {rates}: accuracy {row['personal_accuracy']:.4f}", flush=True)
    return Score(row["personal_accuracy"], row["test_samples"])


def record(table: Path, dataset: str, model: str, algorithm: str, rates: dict[str, float]) -> None:
    """Put one algorithm's rates into the table, which another search may be writing to as well."""
    with filelock.FileLock(table.with_suffix(".lock")):
        found = tomllib.loads(table.read_text()) if table.exists() else {}
        for name, rate in rates.items():
            cases = found.setdefault(name, {})
            cases.setdefault(dataset, {}).setdefault(model, {})[algorithm] = rate
            found[name] = {data: dict(sorted(cases[data].items())) for data in sorted(cases)}
        write_atomically(table, (HEADER + tomli_w.dumps(found)).encode())


def main(
    dataset: str,
    models: list[str],
    algorithms: Annotated[str, typer.Option(help="Only these.")] = ",".join(ALGORITHMS),
    data_dir: Annotated[str, typer.Option(help="Where the data set is.")] = "~/.cache/novalayer",
    table: Annotated[Path, typer.Option(help="The file to write to.")] = TUNED_RATES_FILE,
) -> None:
    """Tune the rates of each algorithm with each of the models, in this process."""
    source = {} if dataset == "digits" else {"data-dir": data_dir}  # scikit-learn has the digits.
    with Simulator(many=True, reports=False) as simulator:
        for model in models:
            up = () if model in _DEEP_MODELS else UP
            for algorithm in algorithms.split(","):
                print(f"{algorithm} with {model} on {dataset}", flush=True)
                settings = trial_settings(dataset, model, algorithm) | source
                untuned = untuned_rates(dataset, model, algorithm)
                try:
                    rates = choose_rates(untuned, partial(run_trial, simulator, settings), up)
                except SettingsError as refusal:  # Such as FedRep's, of a model that is all head.
                    print(f"  left out: {refusal}", flush=True)
                    continue
                rates = at_full_width(model, rates)
                print(f"  chosen: {rates}", flush=True)
                record(table, dataset, model, algorithm, rates)


if __name__ == "__main__":
    typer.run(main)
