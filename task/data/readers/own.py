"""Works out what a user's path holds, and for whom."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from task.common import DataError, log
from task.common.names import client_id, list_few, value_key
from task.data.client_data import MANIFEST, ClientData
from task.data.named.catalog import HUB_PREFIX
from task.data.prepared import Prepared
from task.data.readers.arrays import pickled, read_npz
from task.data.readers.hub import read_hub
from task.data.readers.images import Images, is_image
from task.data.readers.table import Table
from task.data.readers.table_file import SUFFIXES, TableFile
from task.data.samples import ReadOptions, Samples

_TRAIN = {"train", "training"}
_TEST = ("test", "testing", "val", "valid", "validation")
_LITTER = re.compile(r"[.~].*|thumbs\.db|desktop\.ini|__macosx", re.IGNORECASE)
_DATA_SUFFIXES = {*SUFFIXES, ".npz"} - {".txt"}


def read_own(location: str, options: ReadOptions) -> Samples | dict[str, Samples]:
    """Return one holder's samples, or each client's where there is a folder or file per client."""
    if location.startswith(HUB_PREFIX):
        return read_hub(location, options)
    path = Path(location).expanduser()
    try:
        if not path.is_dir():
            return _read_file(path, options)
        files = files_under(path)
        # Archives often wrap everything in one folder.
        while _is_wrapper(path, files):
            path /= files[0].parts[len(path.parts)]
        return _read_clients(path, files, options) or _read_holder(path, files, options)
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
    path.stat()  # A missing file is reported as missing, whatever its suffix.
    if suffix == ".npz":
        return read_npz(path, options)
    if suffix in (".pkl", ".pickle", ".pt", ".pth"):
        raise pickled(path)
    if suffix not in SUFFIXES:
        expected = "a .csv, .tsv, .parquet or .npz file, or a folder"
        raise DataError(f"{path} is not {expected}. Save it as one.")
    return Table([TableFile.read(path, options)], options)


def _read_holder(path: Path, files: Sequence[Path], options: ReadOptions) -> Samples:
    if (path / MANIFEST).exists():
        data = ClientData.load(path)
        inputs, labels = map(np.concatenate, zip(data.train, data.test, strict=True))
        return Prepared(data.manifest.spec, inputs, labels, len(data.train[1]))
    if _holds_images(files, options):
        return _read_images(path, files)
    found = [file for file in files if _is_data(file)]
    note_skipped(path, [file for file in files if not _is_data(file)])
    if len(found) == 1:
        return _read_file(found[0], options)
    train, test = _divide({file: file.stem for file in found})
    if len(train) != 1 or len(test) != 1 or ".npz" in (train[0].suffix, test[0].suffix):
        raise DataError(
            f"{path} should hold a folder of images per class, one table or .npz file, or a train "
            f"and a test table. It has {list_few([file.name for file in files]) or 'nothing'}."
        )
    note_skipped(path, [file for file in found if file not in train + test])
    tables = [TableFile.read(file, options) for file in train + test]
    lacking = sorted(tables[0].columns.keys() - tables[1].columns.keys())
    if lacking:
        advice = f"To do without it, give only {train[0]}."
        raise DataError(f"{test[0]} lacks the columns {list_few(lacking)}. {advice}")
    return Table(tables, options)


def _divide(names: Mapping[Path, str]) -> tuple[list[Path], list[Path]]:
    """Return the paths that are named for training, and those with the first name in `_TEST`."""
    words = {path: set(re.split(r"[\W_]+", name.lower())) for path, name in names.items()}
    tests = ([path for path in names if word in words[path]] for word in _TEST)
    return [path for path in names if words[path] & _TRAIN], next(filter(None, tests), [])


def _read_images(folder: Path, files: Sequence[Path]) -> Images:
    depth = len(folder.parts)
    # A class may be called "train" too, but then it has no folders in it.
    tops = {f.parts[depth] for f in files if len(f.parts) > depth + 2 and is_image(f)}
    train, test = _divide({folder / top: top for top in tops})
    labels = {}
    is_test = []
    skipped = []
    for file in files:
        top = folder / file.parts[depth]
        from_class = file.parts[depth + 1 :] if train else file.parts[depth:]
        if not is_image(file) or (train and top not in train + test):
            skipped.append(file)
        elif len(from_class) < 2:
            raise DataError(f"{file} is in no class's folder. Move it into one, or delete it.")
        else:
            labels[file] = from_class[0]
            is_test.append(bool(train) and top not in train)
    note_skipped(folder, skipped)
    return Images([(str(file), file) for file in labels], list(labels.values()), is_test)


def _read_clients(folder: Path, files: Sequence[Path], options: ReadOptions) -> dict[str, Samples]:
    """Return each client's samples, or nothing if the folder is one holder's."""
    depth = len(folder.parts)
    has_images = _holds_images(files, options)
    groups = defaultdict(list)
    for file in files:
        if len(file.parts) > depth + 1 or (_is_data(file) and not has_images):
            groups[folder / file.parts[depth]].append(file)
    names = {top: top.name if top.is_dir() else top.stem for top in groups}
    train, test = _divide(names)
    if len(groups) < 2 or (train and test):
        return {}
    if has_images and not _are_clients(groups, options.natural):
        return {}
    clients = {client_id(names[top]): top for top in groups}
    if len({name.lower() for name in clients}) < len(groups):
        found = list_few([top.name for top in groups])
        raise DataError(f"Two clients in {folder} have the same name: {found}.")
    log.info("%s holds %d clients: %s.", folder, len(clients), list_few(clients))
    found = {name: _read_holder(top, groups[top], options) for name, top in clients.items()}
    for name, top in clients.items():
        found[name].owner = names[top]
    return found


def _are_clients(groups: Mapping[Path, Sequence[Path]], natural: bool | None) -> bool:
    """Tell CLIENT/CLASS/image from CLASS/SUBFOLDER/image: classes recur among the clients."""
    if natural is not None:
        return natural
    inner: Counter[str] = Counter()
    for top, files in groups.items():
        nested = [file for file in files if file.parent != top and is_image(file)]
        inner.update({value_key(file.parts[len(top.parts)]) for file in nested})
    if len(inner) > 1 and max(inner.values()) == 1:
        advice = "If they are clients, set partition to natural."
        log.warning("The top folders are read as classes. %s", advice)
    return len(inner) > 1 and max(inner.values()) > 1


def _holds_images(files: Sequence[Path], options: ReadOptions) -> bool:
    """A table may have a few pictures beside it, and images a few tables."""
    tables = sum(map(_is_data, files))
    return sum(map(is_image, files)) > 3 * tables and not (tables and options.label_column)


def _is_wrapper(folder: Path, files: Sequence[Path]) -> bool:
    """Whether all is in one subfolder, whose images are all in folders of their own."""
    depth = len(folder.parts)
    image_depths = [len(file.parts) for file in files if is_image(file)]
    tops = {file.parts[depth] for file in files}
    return len(tops) == 1 and min(image_depths, default=0) > depth + 2


def _is_data(file: Path) -> bool:
    return file.suffix.lower() in _DATA_SUFFIXES


def note_skipped(folder: Path, files: Sequence[Path]) -> None:
    if files:
        names = [str(file.relative_to(folder)) for file in files]
        log.warning("%s: %d files are not used: %s.", folder, len(files), list_few(names, 4))
