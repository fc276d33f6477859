"""Works out what a user's path holds, and for whom."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from task.common.errors import DataError
from task.common.log import log
from task.common.names import client_id, list_few, value_key
from task.data.client_data import MANIFEST, ClientData
from task.data.named.catalog import HUB_PREFIX
from task.data.readers import images, table_file
from task.data.readers.arrays import pickled, read_npz
from task.data.readers.hub import read_hub
from task.data.readers.images import Images
from task.data.readers.table import Table
from task.data.readers.table_file import TableFile
from task.data.samples import Prepared, ReadOptions, Samples

_TRAIN, _TEST = {"train", "training"}, ("test", "testing", "val", "valid", "validation")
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
        # Archives often wrap everything in one folder.
        while len({file.parts[len(path.parts)] for file in files}) == 1 and _is_nested(path, files):
            path /= files[0].parts[len(path.parts)]
        if clients := _clients(path, files, options):
            log.info("%s holds %d clients: %s.", path, len(clients), list_few(clients))
            return {name: _read_holder(*where, options) for name, where in clients.items()}
        return _read_holder(path, files, options)
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def read_one(location: str, options: ReadOptions) -> Samples:
    found = read_own(location, options)
    if isinstance(found, dict):
        raise DataError(f"{location} holds the data of several clients: {list_few(found)}.")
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
    if _holds_images(files, options):
        return _read_images(path, files)
    found = [file for file in files if _is_data(file)]
    note_skipped(path, [file for file in files if not _is_data(file)])
    if len(found) == 1:
        return _read_file(found[0], options)
    train, test = _divide(found, lambda file: file.stem)
    if len(train) != 1 or len(test) != 1 or ".npz" in (train[0].suffix, test[0].suffix):
        raise DataError(
            f"{path} should hold a folder of images per class, one table or .npz file, or a train "
            f"and a test table. It has {list_few([file.name for file in files]) or 'nothing'}."
        )
    note_skipped(path, [file for file in found if file not in train + test])
    tables = [TableFile.read(file, options) for file in train + test]
    if lacking := tables[0].columns.keys() - tables[1].columns.keys():
        raise DataError(
            f"{test[0]} lacks the columns {list_few(sorted(lacking))}. "
            f"To do without it, give only {train[0]}."
        )
    return Table(tables, options)


def _divide(parts: Sequence[Path], name: Callable[[Path], str]) -> tuple[list[Path], list[Path]]:
    """Return the parts that are named for training, and those of the first name for testing."""
    words = {part: set(re.split(r"[\W_]+", name(part).lower())) for part in parts}
    tests = ([part for part in parts if word in words[part]] for word in _TEST)
    return [part for part in parts if words[part] & _TRAIN], next(filter(None, tests), [])


def _read_images(folder: Path, files: Sequence[Path]) -> Images:
    depth = len(folder.parts)
    # A class may be called "train" too, but then it has no folders in it.
    tops = {folder / f.parts[depth] for f in files if len(f.parts) > depth + 2 and _is_image(f)}
    train, test = _divide(sorted(tops), lambda top: top.name)
    pictures, labels, is_test, skipped = [], [], [], []
    for file in files:
        top, *below = file.parts[depth:]
        if not _is_image(file) or (train and folder / top not in train + test):
            skipped.append(file)
        elif len(below) < 1 + bool(train):
            raise DataError(f"{file} is in no class's folder. Move it into one, or delete it.")
        else:
            pictures.append((str(file), file))
            labels.append(below[0] if train else top)
            is_test.append(bool(train) and folder / top not in train)
    note_skipped(folder, skipped)
    return Images(pictures, labels, is_test)


def _clients(
    folder: Path, files: Sequence[Path], options: ReadOptions
) -> dict[str, tuple[Path, list[Path]]]:
    """Return each client's place and files, or nothing if the folder is one holder's."""
    depth, has_images = len(folder.parts), _holds_images(files, options)
    groups = defaultdict(list)
    for file in files:
        if len(file.parts) > depth + 1 or (_is_data(file) and not has_images):
            groups[folder / file.parts[depth]].append(file)
    names = {top: top.name if top.is_dir() else top.stem for top in groups}
    if len(groups) < 2 or all(_divide(list(groups), names.__getitem__)):
        return {}
    if has_images and not _are_clients(groups, options.natural):
        return {}
    clients = {client_id(names[top]): (top, group) for top, group in groups.items()}
    if len({name.lower() for name in clients}) < len(groups):
        raise DataError(
            f"Two clients in {folder} have the same name: {list_few([t.name for t in groups])}."
        )
    return clients


def _are_clients(groups: Mapping[Path, Sequence[Path]], natural: bool | None) -> bool:
    """Tell CLIENT/CLASS/image from CLASS/SUBFOLDER/image: classes recur among the clients."""
    if natural is not None:
        return natural
    inner = Counter(
        name
        for top, files in groups.items()
        for name in {
            value_key(f.parts[len(top.parts)]) for f in files if f.parent != top and _is_image(f)
        }
    )
    if len(inner) > 1 and max(inner.values()) == 1:
        log.warning(
            "The top folders are read as classes. If they are clients, set partition to natural."
        )
    return len(inner) > 1 and max(inner.values()) > 1


def _holds_images(files: Sequence[Path], options: ReadOptions) -> bool:
    """A table may have a few pictures beside it, and images a few tables."""
    tables = sum(map(_is_data, files))
    return sum(map(_is_image, files)) > 3 * tables and not (tables and options.label_column)


def _is_nested(folder: Path, files: Sequence[Path]) -> bool:
    return all(
        len(file.parts) > len(folder.parts) + 2 for file in files if _is_image(file)
    ) and any(map(_is_image, files))


def _is_image(file: Path) -> bool:
    return file.suffix.lower() in images.SUFFIXES


def _is_data(file: Path) -> bool:
    return file.suffix.lower() in _DATA_SUFFIXES


def note_skipped(folder: Path, files: Sequence[Path]) -> None:
    if files:
        names = [str(file.relative_to(folder)) for file in files]
        log.warning("%s: %d files are not used: %s.", folder, len(files), list_few(names, 4))
