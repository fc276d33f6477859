"""Runs a site's SuperNode, reconnects it, and explains a refusal."""

import socket
import ssl
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from novalayer.deploy.kit import CA_CERTIFICATE, SITE_KEY, SiteKit
from novalayer.launch.display import say
from novalayer.launch.environment import flower_environment
from novalayer.launch.processes import free_port, guarded
from task.client_data import ClientData
from task.errors import NovalayerError, RefusalError, SettingsError
from task.storage import write_atomically

_GRACE_SECONDS = 5
_RETRY_SECONDS = 2
_CONNECTED = "SuperNode ID:"


@dataclass(frozen=True)
class _Refusal:
    flower_says: str
    advice: str
    patience: float
    """How long this refusal can be a passing one, in seconds."""


_REFUSALS = (
    _Refusal(
        "No SuperNode found",
        "The server does not know this site's key: it was revoked, or belongs to another "
        "federation. Ask the server's operator for a new folder from `novalayer deploy add-site`.",
        patience=30,  # A server that has just started is still registering its keys.
    ),
    _Refusal(
        "could not be activated",
        "The server counts this site as connected already. It notices a killed site after about a "
        "minute. If this lasts, another process is using this site's key.",
        patience=120,
    ),
    _Refusal(
        "Invalid timestamp",
        "The server refuses this site because their clocks differ. Synchronise both.",
        patience=0,
    ),
)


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
    refused_since: dict[_Refusal, float] = {}
    while True:
        _wait_for_server(kit)
        output = "".join(_run_supernode(kit, local_port or free_port()))
        refusal = next((r for r in _REFUSALS if r.flower_says in output), None)
        if _CONNECTED in output:
            refused_since.clear()
            say("The connection to the server has ended. Connecting again.", warning=True)
        elif refusal is None:
            raise NovalayerError(f"The SuperNode did not start:\n{output.strip()}")
        else:
            if refusal not in refused_since and refusal.patience:
                say(f"{refusal.advice} Trying for {refusal.patience:g} s more.", warning=True)
            since = refused_since.setdefault(refusal, time.monotonic())
            if time.monotonic() - since >= refusal.patience:
                raise NovalayerError(refusal.advice)
        time.sleep(_RETRY_SECONDS)


def _prepare(kit: SiteKit) -> None:
    """Find faults in the data and the device now, while the operator is watching."""
    config = kit.config
    data_path, state_dir = _resolve(kit, config.data), _resolve(kit, config.state_dir)
    data = ClientData.load(data_path)
    if config.device not in ("auto", "cpu"):
        from task.devices import choose_device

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
        "share-label-counts": config.share_label_counts,
    }
    write_atomically(_node_config_path(kit), tomli_w.dumps(node_config).encode())
    say(
        f"Site {config.name} is client {data.manifest.client or config.name}, with "
        f"{len(data.train[1])} training and {len(data.test[1])} held-out samples. "
        f"It keeps its state in {state_dir}."
    )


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


def _run_supernode(kit: SiteKit, local_port: int) -> Iterator[str]:
    """Yield what the SuperNode prints up to its connecting, and pass on the rest."""
    home, connected = _node_config_path(kit).parent, False
    with guarded(
        supernode_command(kit, local_port),
        environment=flower_environment(home),
        cwd=home,
        output=subprocess.PIPE,
        grace=_GRACE_SECONDS,
    ) as supernode:
        for raw in supernode.stdout or ():
            line = raw.decode(errors="replace")
            if connected:
                print(line, end="", flush=True)
                continue
            if connected := _CONNECTED in line:
                say(f"Connected to {kit.config.address}. Waiting for a run.")
            yield line


def _resolve(kit: SiteKit, path: str) -> Path:
    return kit.folder / Path(path).expanduser()


def _node_config_path(kit: SiteKit) -> Path:
    return _resolve(kit, kit.config.state_dir) / "flwr" / "node-config.toml"
