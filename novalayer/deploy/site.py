"""Runs a site's SuperNode, reconnects it, and explains a refusal."""

import socket
import ssl
import time
from pathlib import Path

import tomli_w

from novalayer.deploy.certificates import CA_CERTIFICATE
from novalayer.deploy.kit import SITE_KEY, SiteKit
from novalayer.launch.display import say
from novalayer.launch.environment import flower_environment, free_port
from novalayer.launch.guardian import guarded, log_lines
from novalayer.launch.resources import usable_device
from task.common import NovalayerError, column_key, write_atomically
from task.data.client_data import MANIFEST, ClientData
from task.data.column_map import read_column_map
from task.data.samples import ReadOptions

_NODE_CONFIG = "flwr/node-config.toml"
_NODE_SETTINGS = {"name", "device", "label_column", "share_label_counts"}
_RETRY_SECONDS = 2
_UNKNOWN_KEY = (
    "The server does not know this site's key: it was revoked, or is from another federation. Ask "
    "the server's operator for a new folder from `novalayer deploy add-site`. (The server also "
    "refuses a key that another process is connected with.)"
)
_STILL_ONLINE = (
    "The server still counts this site as connected, and needs a minute to notice that it was not."
)
_ONLINE_PATIENCE_SECONDS = 120
_KEY_PATIENCE_SECONDS = 30  # A server that has just started is still registering its keys.

# What a SuperNode reports only in its output: it exits with 1 whatever went wrong.
_CLOCKS_DIFFER = "Invalid timestamp"
# Flower's FLEET_NODE_ACTIVATION_FAILED: the key is unknown, or counts as online already.
_KEY_REFUSED = "[code: 2004]"
_CONNECTED = "SuperNode ID:"
_SIGNED_OFF = "terminated gracefully"  # Also when the server has dropped its key.


def run_site(kit: SiteKit, local_port: int | None = None) -> None:
    """Run until interrupted, or until the server's refusal proves lasting."""
    _prepare(kit)
    online = kit.state_dir / "flwr" / "online"  # Exists while the server may count us as connected.
    refused_at = None
    while True:
        _wait_for_server(kit)
        output = _run_supernode(kit, local_port or free_port(), online)
        if output is None:
            refused_at = None
            say("The connection to the server has ended. Connecting again.", warning=True)
        elif _CLOCKS_DIFFER in output:
            raise NovalayerError("This site's clock and the server's differ. Synchronise both.")
        elif _KEY_REFUSED not in output:
            raise NovalayerError(f"The SuperNode did not start:\n{output.strip()}")
        else:
            patience = _ONLINE_PATIENCE_SECONDS if online.exists() else _KEY_PATIENCE_SECONDS
            if refused_at is None:
                refused_at = time.monotonic()
                cause = _STILL_ONLINE if online.exists() else _UNKNOWN_KEY
                say(f"{cause} Trying for {patience} s.", warning=True)
            if time.monotonic() - refused_at > patience:
                online.unlink(missing_ok=True)
                raise NovalayerError(_UNKNOWN_KEY)
        time.sleep(_RETRY_SECONDS)


def _prepare(kit: SiteKit) -> None:
    """Find faults in the data and the device now, while the operator is watching."""
    config = kit.config
    data_path = kit.folder / Path(config.data).expanduser()
    label = column_key(config.label_column) or None
    options = ReadOptions(label_column=label, column_map=read_column_map(kit.file))
    description = _describe_data(data_path, config.name, options)
    if config.device not in ("auto", "cpu"):
        usable_device(config.device)
    for name in (CA_CERTIFICATE, SITE_KEY):
        if not config.insecure and not (kit.folder / name).is_file():
            raise NovalayerError(f"{kit.folder / name} is missing.")
    node_config = config.model_dump(by_alias=True, include=_NODE_SETTINGS)
    node_config |= {"data": str(data_path), "state-dir": str(kit.state_dir)}
    node_config["columns-file"] = str(kit.file)
    write_atomically(kit.state_dir / _NODE_CONFIG, tomli_w.dumps(node_config).encode())
    say(f"Site {config.name} {description}. It keeps its state in {kit.state_dir}.")


def _describe_data(path: Path, name: str, options: ReadOptions) -> str:
    from task.data.readers.own import read_one

    if (path / MANIFEST).exists():
        data = ClientData.load(path)
        sizes = f"{len(data.train[1])} training and {len(data.test[1])} held-out samples"
        return f"is client {data.manifest.client or name}, with {sizes}"
    if not path.exists():
        raise NovalayerError(f"There is no {path}. Give this site's data with --data PATH.")
    if not (options.label_column or (path.is_dir() and not any(path.glob("*.*")))):
        return f"reads {path} when a run starts"  # Only the run knows the label's column.
    samples = read_one(str(path), options)
    return f"has {len(samples.labels.codes)} samples of {len(samples.labels.names)} classes"


def _wait_for_server(kit: SiteKit) -> None:
    """Connect before the SuperNode does, to explain an absent server or a wrong certificate."""
    config = kit.config
    announced = False
    while True:
        try:
            with socket.create_connection((config.host, config.port), timeout=10) as connection:
                if not config.insecure:
                    _tls_context(kit).wrap_socket(connection, server_hostname=config.host).close()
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


def _tls_context(kit: SiteKit) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=kit.folder / CA_CERTIFICATE)
    except ssl.SSLError:
        raise NovalayerError(f"{kit.folder / CA_CERTIFICATE} is not a certificate.") from None
    context.set_alpn_protocols(["h2"])
    return context


def _run_supernode(kit: SiteKit, local_port: int, online: Path) -> str | None:
    """Run it until it ends. If it never connected, return what it printed."""
    command = ["flower-supernode", "--superlink", kit.config.address]
    command += ["--node-config", str(kit.state_dir / _NODE_CONFIG)]
    command += ["--host", "127.0.0.1", "--port", str(local_port)]
    if kit.config.insecure:
        command += ["--insecure"]
    else:
        command += ["--root-certificates", str(kit.folder / CA_CERTIFICATE)]
        command += ["--auth-supernode-private-key", str(kit.folder / SITE_KEY)]
    home = kit.state_dir / "flwr"
    # Each message waits for this poll, which Flower makes once a second.
    environment = {"FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.25"} | flower_environment(home)
    connected = False
    output = ""
    with guarded(command, env=environment, cwd=home, grace=5) as supernode:
        for line in log_lines(supernode):
            if connected:
                print(line, end="", flush=True)
                if _SIGNED_OFF in line:
                    online.unlink(missing_ok=True)
            elif _CONNECTED in line:
                connected = True
                online.touch()
                say(f"Connected to {kit.config.address}. Waiting for a run.")
            else:
                output += line
    return None if connected else output
