"""Runs a site's SuperNode, reconnects it, and explains a refusal."""

import socket
import ssl
import subprocess
import time
from pathlib import Path

import tomli_w

from novalayer.deploy.kit import CA_CERTIFICATE, SITE_KEY, SiteKit
from novalayer.launch.display import say
from novalayer.launch.environment import flower_environment
from novalayer.launch.processes import free_port, guarded, log_lines
from task.common.errors import NovalayerError, RefusalError, SettingsError
from task.common.names import column_key
from task.common.storage import write_atomically
from task.data.client_data import MANIFEST, ClientData
from task.data.samples import ReadOptions

_GRACE_SECONDS = 5
_RETRY_SECONDS = 2
_CONNECTED = "SuperNode ID:"


# Flower gives one answer both to a key that it does not know and to one that it holds online.
_NOT_ACTIVATED = "Failed to activate SuperNode"
_UNKNOWN_KEY = (
    "The server does not know this site's key: it was revoked, or is from another federation. Ask "
    "the server's operator for a new folder from `novalayer deploy add-site`. (The server also "
    "refuses a key that another process is connected with.)"
)
_STILL_ONLINE = (
    "The server still counts this site as connected, and needs a minute to notice that it was not."
)
# A server that has just started is still registering its keys.
_KEY_PATIENCE_SECONDS, _ONLINE_PATIENCE_SECONDS = 30, 120


def supernode_command(kit: SiteKit, local_port: int) -> list[str]:
    config, security = kit.config, ["--insecure"]
    if not config.insecure:
        security = [
            *("--root-certificates", str(kit.folder / CA_CERTIFICATE)),
            *("--auth-supernode-private-key", str(kit.folder / SITE_KEY)),
        ]
    return [
        *("flower-supernode", "--superlink", config.address, *security),
        *("--node-config", str(_node_config_path(kit))),
        *("--host", "127.0.0.1", "--port", str(local_port)),
    ]


def run_site(kit: SiteKit, local_port: int | None = None) -> None:
    """Run until interrupted, or until the server's refusal proves lasting."""
    _prepare(kit)
    refused_at = None
    while True:
        _wait_for_server(kit)
        output = _run_supernode(kit, local_port or free_port())
        if output is None:
            refused_at = None
            say("The connection to the server has ended. Connecting again.", warning=True)
        elif "Invalid timestamp" in output:
            raise NovalayerError("This site's clock and the server's differ. Synchronise both.")
        elif _NOT_ACTIVATED not in output:
            raise NovalayerError(f"The SuperNode did not start:\n{output.strip()}")
        else:
            was_killed = _online_marker(kit).exists()
            patience = _ONLINE_PATIENCE_SECONDS if was_killed else _KEY_PATIENCE_SECONDS
            if refused_at is None:
                refused_at = time.monotonic()
                say(
                    f"{_STILL_ONLINE if was_killed else _UNKNOWN_KEY} Trying for {patience} s.",
                    warning=True,
                )
            if time.monotonic() - refused_at > patience:
                _online_marker(kit).unlink(missing_ok=True)
                raise NovalayerError(_UNKNOWN_KEY)
        time.sleep(_RETRY_SECONDS)


def _prepare(kit: SiteKit) -> None:
    """Find faults in the data and the device now, while the operator is watching."""
    config = kit.config
    data_path, state_dir = _resolve(kit, config.data), _resolve(kit, config.state_dir)
    holdings = _describe_data(data_path, config.name, config.label_column)
    if config.device not in ("auto", "cpu"):
        from task.training.devices import choose_device

        try:
            choose_device(config.device)
        except RefusalError as error:
            raise SettingsError(f"{error}.") from None
    for name in () if config.insecure else (CA_CERTIFICATE, SITE_KEY):
        if not (kit.folder / name).is_file():
            raise NovalayerError(f"{kit.folder / name} is missing.")
    node_config = {
        "name": config.name,
        "data": str(data_path),
        "state-dir": str(state_dir),
        "device": config.device,
        "label-column": config.label_column,
        "share-label-counts": config.share_label_counts,
    }
    write_atomically(_node_config_path(kit), tomli_w.dumps(node_config).encode())
    say(f"Site {config.name} {holdings}. It keeps its state in {state_dir}.")


def _describe_data(path: Path, name: str, label_column: str) -> str:
    from task.data.readers.own import read_one

    if (path / MANIFEST).exists():
        data = ClientData.load(path)
        sizes = f"{len(data.train[1])} training and {len(data.test[1])} held-out samples"
        return f"is client {data.manifest.client or name}, with {sizes}"
    if not path.exists():
        raise NovalayerError(f"There is no {path}. Give this site's data with --data PATH.")
    if not (label_column or (path.is_dir() and not any(path.glob("*.*")))):
        return f"reads {path} when a run starts"  # Only the run knows the label's column.
    samples = read_one(str(path), ReadOptions(label_column=column_key(label_column) or None))
    return f"has {len(samples.labels.codes)} samples of {len(samples.labels.names)} classes"


def _wait_for_server(kit: SiteKit) -> None:
    """Shake hands ourselves: on a bad certificate, a SuperNode would retry for ever."""
    config, announced = kit.config, False
    while True:
        try:
            with socket.create_connection((config.host, config.port), timeout=10) as connection:
                if not config.insecure:
                    _trust(kit).wrap_socket(connection, server_hostname=config.host).close()
            return
        except ssl.SSLCertVerificationError as error:
            raise NovalayerError(
                f"The server at {config.address} does not match this site's {CA_CERTIFICATE}: "
                f"{error.verify_message}. Check the address, and that this folder and the "
                "server's come from the same `novalayer deploy init`."
            ) from None
        except OSError as error:
            if not announced:
                say(f"Waiting for the server at {config.address}: {error.strerror or error}.")
            announced = True
            time.sleep(_RETRY_SECONDS)


def _trust(kit: SiteKit) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=kit.folder / CA_CERTIFICATE)
    except ssl.SSLError:
        raise NovalayerError(f"{kit.folder / CA_CERTIFICATE} is not a certificate.") from None
    context.set_alpn_protocols(["h2"])
    return context


def _run_supernode(kit: SiteKit, local_port: int) -> str | None:
    """Run it until it ends. If it never connected, return what it printed."""
    home, before, connected = _node_config_path(kit).parent, "", False
    # Each message waits for this poll, which Flower makes once a second.
    environment = {"FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.25"} | flower_environment(home)
    with guarded(
        supernode_command(kit, local_port),
        environment=environment,
        cwd=home,
        output=subprocess.PIPE,
        grace=_GRACE_SECONDS,
    ) as supernode:
        for line in log_lines(supernode):
            if connected:
                print(line, end="", flush=True)
                if "terminated gracefully" in line:  # It signed off, or the server dropped its key.
                    _online_marker(kit).unlink(missing_ok=True)
            elif connected := _CONNECTED in line:
                _online_marker(kit).touch()
                say(f"Connected to {kit.config.address}. Waiting for a run.")
            else:
                before += line
    return None if connected else before


def _online_marker(kit: SiteKit) -> Path:
    """Exists if the server may think that this site is still connected."""
    return _node_config_path(kit).with_name("online")


def _resolve(kit: SiteKit, path: str) -> Path:
    return kit.folder / Path(path).expanduser()


def _node_config_path(kit: SiteKit) -> Path:
    return _resolve(kit, kit.config.state_dir) / "flwr" / "node-config.toml"
