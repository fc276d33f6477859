"""Works out what a user's path holds, and for whom."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from task.client_data import MANIFEST, ClientData
from task.errors import DataError
from task.log import log
from task.names import client_id, some, value_key
from task.sources import images, table_file
from task.sources.arrays import pickled, read_npz
from task.sources.base import Prepared, ReadOptions, Samples
from task.sources.hub import read_hub
from task.sources.images import Images
from task.sources.named import HUB_PREFIX
from task.sources.table import Table
from task.sources.table_file import TableFile

_TRAIN, _TEST = ("train", "training"), ("test", "testing", "val", "valid", "validation")
_LITTER = re.compile(r"[.~].*|thumbs\.db|desktop\.ini|__macosx", re.IGNORECASE)
_DATA_SUFFIXES = {*table_file.SUFFIXES, ".npz"} - {".txt"}


def read_own(location: str, options: ReadOptions) -> Samples | dict[str, Samples]:
    """Return one holder's samples, or each client's where there is a folder or file per client."""
    if location.startswith(HUB_PREFIX):
        return read_hub(location.removeprefix(HUB_PREFIX), options)
    path = Path(location).expanduser()
    try:
        if not path.is_dir():
            return _read_file(path, options)
        files = files_under(path)
        if clients := _clients(path, files):
            log.info("%s holds %d clients: %s.", path, len(clients), some(list(clients)))
            return {name: _read_holder(*where, options) for name, where in clients.items()}
        return _read_holder(path, files, options)
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def read_one(location: str, options: ReadOptions) -> Samples:
    found = read_own(location, options)
    if isinstance(found, dict):
        raise DataError(f"{location} holds the data of several clients: {some(list(found))}.")
    return found


def files_under(folder: Path) -> list[Path]:
    """List the files in one order on every system, without those that the system itself leaves."""

    def fail(error: OSError) -> None:
        raise error

    found = []
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        folders[:] = [name for name in folders if not _LITTER.fullmatch(name)]
        found += [Path(parent, name) for name in names if not _LITTER.fullmatch(name)]
    return sorted(found, key=lambda path: (str(path).casefold(), str(path)))


def _read_file(path: Path, options: ReadOptions) -> Samples:
    suffix = path.suffix.lower()
    path.stat()
    if suffix == ".npz":
        return read_npz(path, options)
    if suffix in (".pkl", ".pickle", ".pt", ".pth"):
        raise pickled(path)
    if suffix not in table_file.SUFFIXES:
        raise DataError(
            f"{path} is not a .csv, .tsv, .parquet or .npz file, or a folder. Save it as one."
        )
    return Table([TableFile.read(path, options)], options)


def _read_holder(path: Path, files: Sequence[Path], options: ReadOptions) -> Samples:
    if (path / MANIFEST).exists():
        data = ClientData.load(path)
        inputs, labels = (np.concatenate(pair) for pair in zip(data.train, data.test, strict=True))
        return Prepared(data.manifest.spec, inputs, labels, len(data.train[1]))
    if any(map(_is_image, files)):
        return _read_images(path, files)
    tables = {file.stem.lower(): file for file in files if _is_data(file)}
    note_skipped(path, [file for file in files if not _is_data(file)])
    train, test = (
        next((tables[s] for s in stems if s in tables), None) for stems in (_TRAIN, _TEST)
    )
    if len(found := [file for file in files if _is_data(file)]) == 1:
        return _read_file(found[0], options)
    if train and test and ".npz" not in (train.suffix, test.suffix):
        note_skipped(path, [file for file in found if file not in (train, test)])
        return Table([TableFile.read(file, options) for file in (train, test)], options)
    raise DataError(
        f"{path} should hold a folder of images per class, one table or .npz file, or a train and "
        f"a test table. It has {some([file.name for file in files]) or 'nothing'}."
    )


def _read_images(folder: Path, files: Sequence[Path]) -> Images:
    tops = {entry.name.lower() for entry in folder.iterdir() if entry.is_dir()}
    divided = not tops.isdisjoint(_TRAIN)
    test_name = next((name for name in _TEST if name in tops), None)
    pictures, labels, is_test, skipped = [], [], [], []
    for file in files:
        parts = file.parts[len(folder.parts) :]
        if not _is_image(file) or (divided and parts[0].lower() not in (*_TRAIN, test_name)):
            skipped.append(file)
        elif len(parts) < 2 + divided:
            raise DataError(f"{file} is in no class's folder. Move it into one, or delete it.")
        else:
            pictures.append((str(file), file))
            labels.append(parts[divided])
            is_test.append(divided and parts[0].lower() == test_name)
    note_skipped(folder, skipped)
    if all(is_test):
        raise DataError(f"{folder} has no training images.")
    return Images(pictures, labels, is_test)


def _clients(folder: Path, files: Sequence[Path]) -> dict[str, tuple[Path, list[Path]]]:
    """Return each client's place and files, or nothing if the folder is one holder's."""
    depth, has_images = len(folder.parts), any(map(_is_image, files))
    groups, inner = defaultdict(list), defaultdict(set)
    for file in files:
        top, *rest = file.parts[depth:]
        if rest or (_is_data(file) and not has_images):
            groups[top].append(file)
        if len(rest) > 1 and _is_image(file):
            inner[value_key(rest[0])].add(top)
    names = {top: top if (folder / top).is_dir() else Path(top).stem for top in groups}
    if len(groups) < 2 or any(name.lower() in _TRAIN for name in names.values()):
        return {}
    if has_images:
        # Clients have class folders in them, where a class has its images, or one folder of them.
        direct = any(_is_image(file) and len(file.parts) == depth + 2 for file in files)
        if direct or len(inner) < 2:
            return {}
    clients = {client_id(names[top]): (folder / top, group) for top, group in groups.items()}
    if len({name.lower() for name in clients}) < len(groups):
        raise DataError(f"Two clients in {folder} have the same name: {some(sorted(groups))}.")
    return clients


def _is_image(file: Path) -> bool:
    return file.suffix.lower() in images.SUFFIXES


def _is_data(file: Path) -> bool:
    return file.suffix.lower() in _DATA_SUFFIXES


def note_skipped(folder: Path, files: Sequence[Path]) -> None:
    if files:
        names = [str(file.relative_to(folder)) for file in files]
        log.warning("%s: %d files are not used: %s.", folder, len(files), some(names, 4))
