"""Loads the arrays of an `.npz` file, after checking what their headers declare."""

import math
import zipfile
import zlib
from pathlib import Path

import numpy as np
import numpy.lib.format as npy

from task.common import DataError, Tensors, log
from task.data.samples import LONG_READ, check_fits_in_memory


def load_npz(path: Path) -> Tensors:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            check_fits_in_memory(path, size, "Use a part of it.")
            members = [m for m in archive.infolist() if _is_array(path, archive, m)]
            arrays = {}
            for member in members:
                name = member.filename.removesuffix(".npy")
                if member.file_size > LONG_READ:
                    log.info("%s: reading %s, %d MB.", path, name, member.file_size / 1e6)
                with archive.open(member) as file:
                    arrays[name] = np.asarray(npy.read_array(file, allow_pickle=False))
            return arrays
    # zipfile raises RuntimeError for a password or an unknown compression.
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise DataError(f"{path} is not an .npz file that can be read: {error}.") from error


def _is_array(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bool:
    """Raise if it is one that must not be read."""
    with archive.open(member) as file:
        magic = file.read(npy.MAGIC_LEN)
        if not magic.startswith(npy.MAGIC_PREFIX):
            return False
        is_version_1 = magic == npy.magic(1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise pickled(path)
    declared = math.prod(shape) * max(dtype.itemsize, 1)
    if declared > member.file_size:
        raise DataError(
            f"{path}: {member.filename} declares the shape {shape}, which takes {declared:,} "
            f"bytes, but it holds {member.file_size:,}. The file is damaged: save it again."
        )
    return True


def pickled(path: Path) -> DataError:
    return DataError(
        f"{path} holds pickled objects, and reading those can run code. If you trust the file, "
        "load it yourself and save plain arrays: "
        "np.savez('data.npz', x=np.stack(x).astype('float32'), y=np.asarray(y).astype(str))."
    )
