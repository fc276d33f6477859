"""Loads a simulation's data, and lays each client's share where its worker can read it."""

import shutil
from collections.abc import Mapping

from server_app.data_source import DataSource
from server_app.run.directory import RunDirectory
from server_app.split_data import SplitData
from server_app.task_data import TaskData
from task.common import DataError
from task.data.spec import DataSpec

SimulatedData = SplitData | TaskData


def load(
    given: Mapping[str, object], source: DataSource | None = None, spec: DataSpec | None = None
) -> SimulatedData:
    data = TaskData.load(given) if given.get("task") else SplitData.load(given, source, spec)
    data.settings.check_clients(data.ids)
    return data


def check_unchanged(directory: RunDirectory, data: SimulatedData) -> None:
    if directory.info().data_checksum not in (None, data.checksum):
        raise DataError(
            f"The data or its split is not the one that {directory.path} was trained on. "
            "Check the data's files, dataset, data-dir, and the versions in run.json."
        )


def lay_out(directory: RunDirectory, data: SimulatedData) -> None:
    check_unchanged(directory, data)
    clear(directory)
    data.write(directory.samples)
    if data.checks:
        directory.write_checks(data.checks)
    directory.update_info(
        spec=data.spec,
        data_checksum=data.checksum,
        samples_moved=data.moved,
        names=data.names,
        grouped=isinstance(data, SplitData) and data.grouped,
    )


def clear(directory: RunDirectory) -> None:
    """Remove the samples, so that a run directory can be shared without them."""
    shutil.rmtree(directory.samples, ignore_errors=True)
