"""Time and memory to read, encode and split data, at its usual size and at ten times that.

TMPDIR=/dev/shm python -m benchmarks.loading

A folder in memory keeps the disk and its cache, which favours the small size, out of the figures.
"""

import io
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

import task.data.readers.own  # noqa: F401  Not counted as loading.
from server_app.split_data import SplitData

SIZES = (60_000, 600_000)


def write_table(folder: Path, count: int) -> Path:
    rng, path = np.random.default_rng(0), folder / "table.csv"
    with path.open("w") as file:
        file.write(",".join(f"x{i}" for i in range(10)) + ",colour,label\n")
        for row in range(count):
            numbers = ",".join(f"{value:.3f}" for value in rng.normal(size=10))
            file.write(f"{numbers},colour-{row % 7},{row % 10}\n")
    return path


def write_images(folder: Path, count: int) -> Path:
    png = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(256, size=(28, 28), dtype=np.uint8)).save(
        png, "png"
    )
    for label in range(10):
        (folder / str(label)).mkdir()
        for number in range(count // 10):
            (folder / str(label) / f"{number}.png").write_bytes(png.getvalue())
    return folder


def load(path: Path) -> tuple[float, float]:
    """Return the seconds, and the megabytes by which the process's peak memory grew."""
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    SplitData.load({"dataset": str(path)})
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return time.perf_counter() - started, grown / 1024


def main() -> None:
    for kind, write in (("rows", write_table), ("images", write_images)):
        for count in SIZES:
            with (
                tempfile.TemporaryDirectory() as scratch,
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh,
            ):
                seconds, megabytes = fresh.submit(load, write(Path(scratch), count)).result()
            print(f"{count:>7} {kind}: {seconds:.1f} s, {megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
