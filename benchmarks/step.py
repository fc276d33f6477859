"""Where one worker's time goes, with the 28x28 CNN and batches of 10, and what compiling gains.

python -m benchmarks.step
"""

import cProfile
import os
import pstats
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

from benchmarks.peers.common import usual_model
from novalayer.processes.environment import ALLOCATOR_SETTINGS
from task.config.plan import Plan
from task.models import cnn
from task.task import Task
from task.training.devices import CPU
from task.training.learner import Learner

STEPS, REPEATS = 50, 9
PLAN = Plan(lr=0.005, batch_size=10, epochs=1)
# Multiply-adds of one sample's forward pass. Backward doubles each, but conv1 has no input's part.
CONV1, REST = 24 * 24 * 32 * 25, 8 * 8 * 64 * 800 + 1024 * 512 + 512 * 10
FORWARD, TRAINING = CONV1 + REST, 2 * CONV1 + 3 * REST


def seconds(work: Callable[[], object]) -> float:
    """Return how long `work` takes."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def bare_epoch(model: torch.nn.Module, x: torch.Tensor, y: torch.Tensor, plan: Plan) -> None:
    """Train for an epoch in the usual PyTorch loop."""
    optimiser = torch.optim.SGD(model.parameters(), plan.lr)
    for rows in torch.randperm(len(y)).split(plan.batch_size):
        optimiser.zero_grad()
        functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimiser.step()


def restart_with_allocator_settings() -> None:
    """Restart this program with a run's settings of malloc, which glibc reads only at the start."""
    if ALLOCATOR_SETTINGS.keys() - os.environ.keys():
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **ALLOCATOR_SETTINGS})


def main() -> None:
    """Time each way to train and score, and profile a step."""
    torch.set_num_threads(1)
    rng, square = np.random.default_rng(0), torch.randn(512, 512)
    data = rng.normal(size=(10 * STEPS, 1, 28, 28)), rng.integers(10, size=10 * STEPS)
    task = Task(lambda: cnn((1, 28, 28), 10), data, data)
    learner = Learner(task, CPU, rng)
    stock, compiled = (Learner(task, CPU, rng, fast=False) for _ in range(2))
    compiled.model.compile()
    own, bare = Learner(Task(lambda: usual_model("cnn"), data), CPU, rng), usual_model("cnn")
    inputs, labels = map(own.on_device, data)
    print(f"Numba starts in {seconds(lambda: learner.fit(PLAN, rng)):.0f} s")
    print(f"torch.compile starts in {seconds(lambda: compiled.fit(PLAN, rng)):.0f} s")

    works = {
        "training": lambda: learner.fit(PLAN, rng),
        "training with autograd": lambda: stock.fit(PLAN, rng),
        "training with torch.compile": lambda: compiled.fit(PLAN, rng),
        "training your own CNN": lambda: own.fit(PLAN, rng),
        "training it in a bare loop": lambda: bare_epoch(bare, inputs, labels, PLAN),
        "the head epoch": lambda: learner.fit_head(learner.layout.head(1), PLAN, rng),
        "scoring": lambda: learner.score(rng),
        "peak": lambda: [square @ square for _ in range(10)],
    }
    # In turn, so that a slow spell of the machine hits all alike.
    trials = [{name: seconds(work) for name, work in works.items()} for _ in range(REPEATS)]
    median = {name: statistics.median(trial[name] for trial in trials) for name in works}
    peak = 10 * 512**3 / median.pop("peak")
    for name, taken in median.items():
        least = 10 * (TRAINING if name.startswith("training") else FORWARD) / peak
        print(f"{name}: {1e3 * taken / STEPS:.2f} ms per 10 samples, {1e3 * least:.2f} at the peak")

    # Torch's profiler does not see the compiled loops.
    with cProfile.Profile() as profile:
        learner.fit(PLAN, rng)
    calls = pstats.Stats(profile).get_stats_profile().func_profiles
    for name in sorted(calls, key=lambda name: -calls[name].tottime)[:6]:
        print(f"{1e3 * calls[name].tottime / STEPS:.2f} ms of a step in {name}")


if __name__ == "__main__":
    restart_with_allocator_settings()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["NUMBA_CACHE_DIR"] = cache
        main()
