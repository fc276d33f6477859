"""Seconds per round across two sites, over gRPC with TLS, when training takes next to no time.

python -m benchmarks.deployment_overhead
"""

import statistics
import tempfile
from pathlib import Path

import numpy as np

from tests.support.federation import Federation
from tests.support.jobs import rows_of

ROUNDS = 7


def main() -> None:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch, Federation(Path(scratch), "ab") as federation:
        federation.start_server()
        for site in "ab":
            data = Path(scratch, f"{site}.npz")
            np.savez(
                data, x=rng.integers(256, size=(20, 28, 28), dtype=np.uint8), y=np.arange(20) % 10
            )
            script = Path(scratch, "sites", site, "start.sh")
            federation.start(script, "--data", data, "--device", "cpu").wait_for("Connected")
        for algorithm in ("flayer", "fednova"):
            out = Path(scratch, algorithm)
            federation.submit(out, algorithm=algorithm, rounds=ROUNDS, local_steps=1).wait()
            seconds = [
                row["seconds"] for row in rows_of(out)[:-1]
            ]  # The last has the final scoring.
            print(
                f"{algorithm}: median {statistics.median(seconds):.1f} s, max {max(seconds):.1f} s"
            )


if __name__ == "__main__":
    main()
