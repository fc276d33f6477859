"""Starts a site: warm and under its policy if it has one, and else as Flower's SuperNode."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from filelock import FileLock, Timeout

from novalayer.deploy.approval import without_policy
from novalayer.deploy.certificates import expiry_warning, read_node_key
from novalayer.deploy.connection import ca_of, key_file
from novalayer.deploy.kit import REQUEST, SiteKit
from novalayer.deploy.logs import logging_to
from novalayer.deploy.route import Route
from novalayer.deploy.supernode import run_supernode
from novalayer.deploy.warm_site import WarmSite
from novalayer.deploy.wording import typed
from novalayer.launch.resources import usable_device
from strategies.settings.job import label_options
from strategies.settings.schema import split_list
from task.common import NovalayerError, SettingsError, log
from task.common.storage import writing
from task.data.client_data import MANIFEST, ClientData
from task.data.column_map import read_column_map
from task.data.samples import ReadOptions

_LOCK = "flwr/site.lock"


def run_site(kit: SiteKit, local_port: int | None = None) -> None:
    """Run until interrupted, or until the server's refusal proves lasting."""
    if kit.config.policy is None and (kit.folder / REQUEST).exists():
        raise SettingsError(
            f"{kit.file} has lost its [policy], without which the server could run any code here. "
            f"Restore it, or write a new one: {typed('novalayer', 'deploy', 'approve', kit.folder)}"
        )
    # Faults in the data and the device show now, while the operator is watching.
    description = describe_data(kit)
    check_device(kit)
    route, ca = Route.to(kit.config), ca_of(kit)
    warning = ca and expiry_warning(ca)
    read_node_key(key_file(kit))
    with _alone(kit), logging_to(kit.state_dir / "logs" / "site.log"):
        name = kit.config.name
        log.info("Site %s %s. It keeps its state in %s.", name, description, kit.state_dir)
        if warning:
            log.warning("%s", warning)
        if kit.config.policy is None:
            log.warning("%s", without_policy(kit))
            run_supernode(kit, route, local_port)
        elif local_port:
            log.warning("--local-port is ignored: a site with a policy opens no port.")
        log.info("It runs only novalayer's own code, and what the policy in %s approves.", kit.file)
        WarmSite(kit, route).run()


def is_running(kit: SiteKit) -> bool:
    try:
        with _alone(kit, patience=0):
            return False
    except _RunningError:
        return True


def check_device(kit: SiteKit) -> None:
    if kit.config.device not in ("auto", "cpu"):
        usable_device(kit.config.device)


def describe_data(kit: SiteKit) -> str:
    from task.data.readers.own import read_one

    path, config = kit.data, kit.config
    options = ReadOptions(
        **label_options(config.label_column),
        column_map=read_column_map(kit.file),
        column_names=tuple(split_list(config.column_names)),
    )
    if (path / MANIFEST).exists():
        data = ClientData.load(path)
        sizes = f"{len(data.train[1])} training and {len(data.test[1])} held-out samples"
        return f"is client {data.manifest.client or config.name}, with {sizes}"
    if not path.exists():
        raise NovalayerError(f"There is no {path}. Give this site's data with --data PATH.")
    if not (options.label_column or (path.is_dir() and not any(path.glob("*.*")))):
        return f"reads {path} when a run starts"  # Only the run knows the label's column.
    samples = read_one(str(path), options)
    classes = samples.class_counts(np.arange(len(samples.labels.codes)))
    return f"has {len(samples.labels.codes)} samples" + f" of {len(classes)} classes" * bool(
        classes
    )


class _RunningError(NovalayerError):
    pass


@contextmanager
def _alone(kit: SiteKit, patience: float = 2.0) -> Iterator[None]:
    with writing(kit.state_dir):
        try:
            held = FileLock(kit.state_dir / _LOCK).acquire(patience)
        except Timeout:
            raise _RunningError(f"A site is running on {kit.state_dir} already.") from None
    with held:
        yield
