"""Kills whole runs at seeded moments, and compares the resumed run with an unbroken one.

python -m tests.support.kills [MOMENTS]
"""

import random
import sys
import tempfile
import time
from pathlib import Path

from tests.support.jobs import rows_of, untimed_rows, weights_files
from tests.support.processes import REPOSITORY, Background, flags, novalayer

_COMMON = {"rounds": 6, "clients": 4, "device": "cpu"}
JOBS = {
    "fednova": {
        "algorithm": "fednova",
        "momentum": 0.9,
        "server_momentum": 0.9,
        "lr": 0.005,
        **_COMMON,
    },
    "flayer": {
        "model": f"{REPOSITORY}/examples/own_model.py:make_model",
        "fraction": 0.5,
        **_COMMON,
    },
}


def checkpointed(folder):
    return max((int(path.stem[6:]) for path in folder.glob("checkpoints/round-*")), default=-1)


def killed_and_resumed(folder, job, moments, round_seconds):
    """Each moment is a number of rounds, such as 2.4 for partway through the third."""
    command = ["run", *flags(out=folder, **JOBS[job])]
    for moment in moments:
        with Background(folder.with_suffix(".log"), "novalayer", *command) as launcher:
            launcher.wait_for("Clients that train")
            launcher.wait_until(lambda moment=moment: checkpointed(folder) >= int(moment))
            time.sleep(moment % 1 * round_seconds)
        command = ["resume", folder]
    novalayer(*command)
    return folder


def assert_same_run(folder, unbroken):
    assert weights_files(folder) == weights_files(unbroken)
    assert untimed_rows(folder) == untimed_rows(unbroken)
    assert [row["round"] for row in rows_of(folder)] == list(range(1, _COMMON["rounds"] + 1))


def main(count):
    for job in JOBS:
        with tempfile.TemporaryDirectory() as scratch:
            unbroken = killed_and_resumed(Path(scratch, "unbroken"), job, [], 0)
            seconds = sum(row["seconds"] for row in rows_of(unbroken)) / _COMMON["rounds"]
            rng = random.Random(job)
            for trial in range(count):
                moment = (trial + rng.random()) / count * (_COMMON["rounds"] + 0.5)
                folder = killed_and_resumed(Path(scratch, str(trial)), job, [moment], seconds)
                assert_same_run(folder, unbroken)
                print(f"{job}: killed after {moment:.2f} rounds, resumed, identical", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10)
