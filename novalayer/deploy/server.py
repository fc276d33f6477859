"""Runs the SuperLink, and keeps its list of node keys in step with the server's folder."""

import re
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from novalayer.deploy.certificates import CA_CERTIFICATE, expiry_warning
from novalayer.deploy.kit import ServerKit
from novalayer.deploy.logs import logging_to
from novalayer.deploy.wording import typed
from novalayer.launch.control import Control
from novalayer.launch.environment import flower_environment
from novalayer.launch.guardian import guarded, log_lines
from task.common import NovalayerError, SettingsError, log, suggestion, write_atomically


def _superlink_command(kit: ServerKit, listen: str) -> list[str]:
    fleet = f"[{listen}]" if ":" in listen else listen
    command = [sys.executable, "-P", "-m", "novalayer.adapter.superlink"]
    command += [str(round(kit.config.max_reply_mb * 1e6))]
    command += ["--disable-runtime-dependency-installation"]
    command += ["--fleet-api-address", f"{fleet}:{kit.config.port}"]
    # Whoever reaches the Control API can run code here, and on sites without a policy.
    command += ["--host", "127.0.0.1", "--port", str(kit.config.control_port)]
    if kit.config.insecure:
        return [*command, "--insecure"]
    command += ["--ssl-ca-certfile", str(kit.folder / CA_CERTIFICATE)]
    command += ["--ssl-certfile", str(kit.folder / "server.crt")]
    command += ["--ssl-keyfile", str(kit.folder / "server.key")]
    return [*command, "--enable-supernode-auth"]


def serve(kit: ServerKit, listen: str) -> None:
    """Run until interrupted."""
    control = kit.control
    _check_free("127.0.0.1", control.port, "control-port")
    _check_free(listen, kit.config.port, "port")
    with logging_to(kit.folder / "logs" / "server.log"):
        if not kit.config.insecure and (warning := expiry_warning(kit.folder / "server.crt")):
            log.warning("%s", warning)
        _run_superlink(kit, listen)


def _run_superlink(kit: ServerKit, listen: str) -> None:
    control = kit.control
    for of_last_start in (_nodes(kit), control.home / "apps"):
        shutil.rmtree(of_last_start, ignore_errors=True)
    control.write_config()
    command = _superlink_command(kit, listen)
    environment = flower_environment(control.home)
    with guarded(command, env=environment, cwd=control.home, grace=3) as superlink:
        echo = threading.Thread(target=_echo, args=(superlink,), daemon=True)
        echo.start()
        control.wait_until_up(superlink)
        # The SuperLink keeps its state in memory, so it learns the keys anew at each start.
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda site: register(kit, site), kit.config.sites))
        write_atomically(_nodes(kit) / ".ready", b"")
        protection = "WITHOUT encryption or keys" if kit.config.insecure else "with TLS and keys"
        log.info("Ready: sites can connect to %s, %s.", kit.config.address, protection)
        echo.join()
    raise NovalayerError("The SuperLink has stopped.")


def running_control(kit: ServerKit) -> Control:
    if not ((_nodes(kit) / ".ready").exists() and kit.control.is_up()):
        raise NovalayerError(
            f"The server is not running on this machine, or not ready yet. Start it with "
            f"`{typed('novalayer', 'deploy', 'server', kit.folder)}`."
        )
    return kit.control


def revoke_site(kit: ServerKit, name: str) -> None:
    if kit.config.insecure:
        raise SettingsError("This federation has no keys, so anyone who reaches it can connect.")
    if name not in kit.config.sites:
        raise SettingsError(f"There is no site {name}.{suggestion(name, kit.config.sites)}")
    if kit.control.is_listening():
        control = running_control(kit)
        record = _nodes(kit) / name
        if record.exists():
            control.flwr("supernode", "unregister", record.read_text())
            record.unlink()
    kit.remove_site(name)


def site_statuses(kit: ServerKit) -> dict[str, str]:
    """Say for each site whether it is connected. Without keys, only node ids are known."""
    nodes = running_control(kit).flwr("supernode", "list")["nodes"]
    names = {path.read_text(): path.name for path in _nodes(kit).glob("[!.]*")}
    words = {"online": "connected", "offline": "disconnected", "registered": "not connected yet"}
    states = {node["node-id"]: words[node["status"]] for node in nodes if node["status"] in words}
    return {names.get(node, f"node {node}"): state for node, state in states.items()}


def active_runs(kit: ServerKit) -> dict[str, str]:
    runs = running_control(kit).flwr("list")["runs"]
    statuses = {run["run-id"]: run["status"] for run in runs}
    return {run: status for run, status in statuses.items() if not status.startswith("finished")}


def _echo(superlink: subprocess.Popen[bytes]) -> None:
    for line in log_lines(superlink):
        if not re.search(r"\[Fleet\.(Push|Pull|Get)|ControlServicer", line):  # Routine.
            log.info("%s", line.rstrip())


def register(kit: ServerKit, site: str) -> None:
    if not kit.config.insecure:
        key = str(kit.public_key(site))
        answer = kit.control.flwr("supernode", "register", key, "--name", site)
        write_atomically(_nodes(kit) / site, str(answer["node-id"]).encode())


def _nodes(kit: ServerKit) -> Path:
    """Holds a file per site, with the id that the running SuperLink gave its key."""
    return kit.control.home / "nodes"


def _check_free(host: str, port: int, setting: str) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise NovalayerError(
            f"Cannot listen on {host} at port {port}: {error.strerror}. Is the server running "
            f"already? Otherwise change {setting} in server.toml."
        ) from error
