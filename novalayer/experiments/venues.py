"""Where a comparison's runs take place: in a simulation, or at the sites of a federation."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import filterfalse
from pathlib import Path

from novalayer.console import say, without_log
from novalayer.deploy.config_folders import ServerFolder
from novalayer.deploy.server.active_job import ActiveJob
from novalayer.deploy.server.following import reporting_at_sites
from novalayer.deploy.server.submission import check_for_sites, create_run, prepare_resume
from novalayer.experiments.comparison_directory import ComparisonManifest
from novalayer.experiments.design import Design, is_exact
from novalayer.experiments.schedule import Arm
from novalayer.report import write_report
from novalayer.simulate.runs import resume_simulation, start_simulation
from novalayer.simulate.simulator import Simulator
from server_app.data import simulated_data
from server_app.data.splitting import DataCache
from server_app.resuming import given_as_objects
from server_app.run.caveats import has_synthetic_partition
from server_app.run.directory import RunDirectory
from strategies.run_settings import RunSettings
from strategies.runtime.failures import RunError
from task.common.errors import DataError, SettingsError
from task.config.aggregation_settings import FEWEST_MEMBERS

_SUBTRACTION = (
    "Sums that each lack one site can be subtracted from one another, so these runs can tell the "
    "server a single site's part of a secure sum. Each site's audit log shows them."
)


class Venue(ABC):
    """Starts and resumes the runs of one comparison."""

    @abstractmethod
    def completed(self, design: Design) -> Design:
        """Refuse a design that cannot run here, and return it with the sites that it needs."""

    @abstractmethod
    def default_rate(self, arm: Arm) -> float:
        """Return the default learning rate of an arm's model, whatever its algorithm."""

    @abstractmethod
    def opened(self, manifest: ComparisonManifest) -> AbstractContextManager[None]:
        """Return the block within which runs can start and resume."""

    @abstractmethod
    def start(self, settings: Mapping[str, object], path: Path) -> None:
        """Take a new run to its end. One that stops at its data leaves no folder."""

    @abstractmethod
    def resume(self, directory: RunDirectory, changes: Mapping[str, object]) -> None:
        """Take a run from its last checkpoint to its end."""

    def ensure_report(self, directory: RunDirectory) -> None:
        """Write a finished run's report, if a kill came before it."""
        if not directory.report.exists():
            write_report(directory)


class InSimulation(Venue):
    """Simulates the runs on this machine, or on the Ray cluster at `ray_address`."""

    def __init__(self, ray_address: str | None = None) -> None:
        self._ray_address, self._data, self._has_reports = ray_address, DataCache(), True

    def completed(self, design: Design) -> Design:
        if design.is_across_sites:
            raise SettingsError(
                "expected-sites needs --server SERVER-DIR: without it a comparison is a simulation."
            )
        for arm in filterfalse(is_exact, design.arms):
            from task.models import find_model  # It imports torch.

            find_model(RunSettings.resolve(arm.settings).job.model)
        return design.with_sites(self._sites(design.arms[0]) if design.leaves_out_sites else {})

    def default_rate(self, arm: Arm) -> float:
        # It depends on the model, and the default model on the data.
        spec = self._load(arm).spec
        return RunSettings.resolve(arm.settings, spec, tuned_rate=False).training.lr

    @contextmanager
    def opened(self, manifest: ComparisonManifest) -> Iterator[None]:
        self._data = DataCache()  # The simulator keeps its own copy.
        # A site's run has no scores of its own rounds, and its report would take longer than a fit.
        self._has_reports = not manifest.design.leaves_out_sites
        with Simulator(
            self._ray_address, many=True, revision=manifest.revision, reports=self._has_reports
        ) as self._simulator:
            yield

    def start(self, settings: Mapping[str, object], path: Path) -> None:
        start_simulation(settings, path, self._simulator)

    def resume(self, directory: RunDirectory, changes: Mapping[str, object]) -> None:
        resume_simulation(directory, changes, self._simulator)

    def ensure_report(self, directory: RunDirectory) -> None:
        if self._has_reports:
            super().ensure_report(directory)

    def _sites(self, arm: Arm) -> dict[str, str]:
        """Return the names of the sites in the data, by their ids."""
        data = self._load(arm)
        if len(data.ids) < 2 or has_synthetic_partition(data.settings.flat()):
            raise SettingsError(
                "folds = sites needs data from two sites or more. Name the column that tells them "
                "apart with client-column, or give a folder with a file for each."
            )
        return {site: data.names.get(site, site) for site in data.ids}

    def _load(self, arm: Arm) -> simulated_data.SimulatedData:
        with without_log():  # The first run shows the notes on the data.
            return simulated_data.load(arm.settings, self._data)


class AtSites(Venue):
    """Runs at a running server's sites, which apply their policies to each run.

    Args:
        job: The comparison's job, once it is the active one. Until then, no run can start.
    """

    def __init__(self, server: ServerFolder, job: ActiveJob | None = None) -> None:
        self._folder, self._job = server, job

    def completed(self, design: Design) -> Design:
        if not design.is_across_sites:
            design = design.overridden({"expected-sites": ",".join(self._folder.config.sites)})
        for arm in design.arms:
            if objects := given_as_objects(arm.settings):
                raise SettingsError(
                    f"A Python object cannot travel to the sites. Give {' and '.join(objects)} "
                    "as file.py:name."
                )
            if RunSettings.resolve(arm.settings).training.uses_dp:
                raise SettingsError(
                    "With dp-epsilon the sites keep their scores, so a comparison would spend "
                    "their privacy budgets and show nothing. Compare in a simulation on public "
                    "data, and submit the best settings once."
                )
            settings = check_for_sites(self._folder, arm.settings)
        if not design.leaves_out_sites:
            return design.with_sites({})
        sites = settings.training.expected_sites
        if len(sites) <= FEWEST_MEMBERS:
            raise SettingsError(
                f"folds = sites needs {FEWEST_MEMBERS + 1} sites or more, so that those that "
                "remain can form a secure sum."
            )
        say(_SUBTRACTION, warning=True)
        return design.with_sites({site: site for site in sites})

    def default_rate(self, arm: Arm) -> float:
        return RunSettings.resolve(arm.settings, tuned_rate=False).training.lr

    def opened(self, manifest: ComparisonManifest) -> AbstractContextManager[None]:
        return nullcontext()

    def start(self, settings: Mapping[str, object], path: Path) -> None:
        try:
            self._take_to_end(create_run(self._folder, settings, path))
        except RunError as error:
            if not RunDirectory(path).was_refused():
                raise
            shutil.rmtree(path)
            raise DataError(str(error.__cause__ or error)) from error  # Without the hint to resume.

    def resume(self, directory: RunDirectory, changes: Mapping[str, object]) -> None:
        if prepare_resume(self._folder, directory, changes):
            self._take_to_end(directory)

    def _take_to_end(self, directory: RunDirectory) -> None:
        assert self._job is not None
        with reporting_at_sites(directory):
            self._job.take_to_end(directory)
