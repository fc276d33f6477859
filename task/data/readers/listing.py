"""Lists the files of a folder, which may hold millions."""

import os
import re
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from task.common import list_few, log

_LITTER = re.compile(
    r"[.~].*|thumbs\.db|desktop\.ini|__macosx|__pycache__|lost\+found|found\.\d{3}"
    r"|\$recycle\.bin|system volume information|@eadir|[@#]recycle|#snapshot",
    re.IGNORECASE,
)


def is_litter(name: str) -> bool:
    """Tell whether a file or folder is hidden, or is one that a system or a file server adds."""
    return bool(_LITTER.fullmatch(name))


def names_under(folder: Path, *, stop_at: str = "") -> list[str]:
    """Return the files' paths within `folder`, in one order on every system, without its litter.

    Each folder is read once, and under its real name if it has one here. The subfolders of one
    that holds the file `stop_at` are not read.
    """
    found: list[str] = []
    repeated = []
    seen = set()
    home = folder.resolve()
    waiting = deque([""])
    while waiting:
        prefix = waiting.popleft()
        path = folder / prefix
        real = path.resolve()
        leads_up = real in home.parents or (prefix and real in path.parent.resolve().parents)
        if real in seen or (leads_up and path.is_symlink()):
            repeated.append(prefix)
            continue
        seen.add(real)
        _, folders, files = next(os.walk(path, onerror=_fail))
        found += (prefix + name for name in files if not is_litter(name))
        for name in [] if stop_at in files else sorted(folders):
            if not is_litter(name):
                add = waiting.append if (path / name).is_symlink() else waiting.appendleft
                add(f"{prefix}{name}/")
    if repeated:
        message = "%s: these links lead back up, or to a folder that is read anyway: %s."
        log.warning(message, folder, list_few(sorted(repeated), 4))
    found.sort()
    found.sort(key=str.casefold)
    return found


def files_under(folder: Path) -> list[Path]:
    return [folder / name for name in names_under(folder)]


def note_skipped(folder: Path, files: Sequence[Path | str]) -> None:
    """Each of `files` is a whole `Path`, or the text of one within `folder`."""
    if files:
        names = [file.relative_to(folder) if isinstance(file, Path) else file for file in files]
        log.warning("%s: files that are not used: %s.", folder, list_few(names, 4))


def _fail(error: OSError) -> None:
    raise error
