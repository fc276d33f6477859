"""Lays each simulated client's share where its worker can read it."""

import shutil

from server_app.run.directory import RunDirectory
from server_app.split_data import SplitData
from task.common import DataError
from task.data.client_file import write_clients


def check_unchanged(directory: RunDirectory, data: SplitData) -> None:
    if directory.info().data_checksum not in (None, data.checksum):
        raise DataError(
            f"The data or its split is not the one that {directory.path} was trained on. "
            "Check the data's files, dataset, data-dir, and the versions in run.json."
        )


def lay_out(directory: RunDirectory, data: SplitData) -> None:
    check_unchanged(directory, data)
    clear(directory)
    write_clients(directory.samples, data.clients())
    directory.update_info(spec=data.spec, data_checksum=data.checksum, samples_moved=data.moved)


def clear(directory: RunDirectory) -> None:
    """Remove the samples, so that a run directory can be shared without them."""
    shutil.rmtree(directory.samples, ignore_errors=True)
