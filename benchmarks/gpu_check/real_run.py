"""One short `novalayer run`, through Flower and Ray."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

_COMMAND = [sys.executable, "-m", "novalayer", "run", "--rounds", "2", "--clients", "2"]
_SECONDS = 180


def run(device: torch.device) -> None:
    """Raise unless every client trained on `device` in every round."""
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        out, log = Path(folder, "run"), Path(folder, "log")
        # A file, since a pipe would stay open in the run's other processes after a timeout.
        with log.open("w") as file:
            command = [*_COMMAND, "--device", str(device), "--out", str(out)]
            done = subprocess.run(command, stdout=file, stderr=file, timeout=_SECONDS, check=False)
        if done.returncode:
            raise RuntimeError("\n".join(log.read_text().splitlines()[-10:]))
        rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    dropped = [row["dropped"] for row in rows if row["dropped"]]
    if dropped:
        raise RuntimeError(f"clients were dropped: {dropped}")
    used = {client["device"] for row in rows for client in row["clients"].values()}
    if {torch.device(name).type for name in used} != {device.type}:
        raise RuntimeError(f"the clients trained on {sorted(used)}")
