"""Downloads a data set's files, and checks them against their published checksums."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from task.common.errors import DataError
from task.common.storage import PARTIAL_SUFFIX, writing

_RETRIES = 2


def fetch(name: str, md5_by_url: Mapping[str, str], data_dir: Path) -> list[Path]:
    """Return the files' paths, after downloading those that are not there yet."""
    folder = data_dir / name
    targets = [folder / url.rpartition("/")[2] for url in md5_by_url]
    advice = f"To work offline, put {', '.join(target.name for target in targets)} in {folder}."
    for url, target in zip(md5_by_url, targets, strict=True):
        if target.exists():
            continue
        # Two runs must not append to one partial file.
        lock = folder / f".{target.name}.lock"
        try:
            with writing(target), FileLock(lock):
                _download(url, md5_by_url[url], target)
        except DataError as error:
            raise DataError(f"{error}\n{advice}") from error
        finally:
            with suppress(OSError):
                lock.unlink(missing_ok=True)
                folder.rmdir()  # Succeeds only if a failure has left it empty.
    return targets


def _download(url: str, md5: str, target: Path) -> None:
    """Save `url` as `target`. What a failed attempt has received is kept for the next one."""
    import pooch  # type: ignore[import-untyped]  # Slow to import, and seldom needed.
    import requests

    partial = target.with_name(f".{target.name}{PARTIAL_SUFFIX}")

    def start_over_if_needed(response: requests.Response, **_: Any) -> None:
        # With 200 the server sends the whole file, and with 416 it rejects the range.
        if response.status_code in (200, 416):
            os.truncate(partial, 0)

    def resume(url: str, output: str, _: object) -> None:
        with partial.open("ab") as file:
            headers = {"Accept-Encoding": "identity"}  # A range must count uncompressed bytes.
            if file.tell():
                headers["Range"] = f"bytes={file.tell()}-"
            hooks = {"response": start_over_if_needed}
            get = pooch.HTTPDownloader(sys.stderr.isatty(), headers=headers, hooks=hooks)
            get(url, file, None)
            os.fsync(file.fileno())
        partial.replace(output)  # pooch deletes this if its checksum is wrong.

    registry = {target.name: f"md5:{md5}"}
    base_url = url.removesuffix(target.name)
    cache = pooch.create(target.parent, base_url, registry=registry, retry_if_failed=_RETRIES)
    try:
        cache.fetch(target.name, downloader=resume)
    except requests.RequestException as error:
        cause: BaseException = error
        while cause.__context__:  # requests buries the system's reason in several wrappers.
            cause = cause.__context__
        raise DataError(f"Cannot download {url}: {cause}.") from error
    except ValueError as error:
        raise DataError(f"The download from {url} does not have the published checksum.") from error
    finally:
        if partial.exists() and partial.stat().st_size == 0:
            partial.unlink()
