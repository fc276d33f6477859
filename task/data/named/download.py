"""Fetches a published file and verifies it."""

import hashlib
import http.client
import io
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import DownloadColumn, Progress

from task.common.errors import DataError
from task.common.storage import write_atomically

_TIMEOUT_SECONDS = 30


def download(url: str, md5: str, target: Path) -> None:
    """Save `url` as `target`, whole and with the published checksum, or not at all."""
    content, console = io.BytesIO(), Console(stderr=True)
    console.print(f"Downloading {url}", markup=False, highlight=False, soft_wrap=True)
    columns = (*Progress.get_default_columns(), DownloadColumn())
    try:
        with (
            urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
            Progress(*columns, console=console, disable=not console.is_terminal) as progress,
        ):
            bar = progress.add_task(target.name, total=response.length)
            while chunk := response.read(1 << 16):
                progress.advance(bar, content.write(chunk))
    except (OSError, http.client.HTTPException) as error:
        raise DataError(f"Cannot download {url}: {getattr(error, 'reason', error)}.") from error
    if hashlib.md5(content.getbuffer(), usedforsecurity=False).hexdigest() != md5:
        raise DataError(f"The download from {url} does not have the published checksum.")
    write_atomically(target, content.getvalue())


def fetch(name: str, files: Sequence[tuple[str, str]], data_dir: Path) -> list[Path]:
    """Download each (url, md5) that is not there yet."""
    targets = [data_dir / name / url.rpartition("/")[2] for url, _ in files]
    for (url, md5), target in zip(files, targets, strict=True):
        try:
            if not target.exists():
                download(url, md5, target)
        except DataError as error:
            wanted = ", ".join(target.name for target in targets)
            raise DataError(
                f"{error}\nTo work offline, put {wanted} in {target.parent}."
            ) from error
    return targets
