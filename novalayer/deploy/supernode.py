"""Runs a site without a policy: Flower's own SuperNode, which runs the code that it is sent."""

import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import tomli_w

from novalayer.deploy.certificates import CA_CERTIFICATE
from novalayer.deploy.connection import RETRY_SECONDS, Refusals, reach
from novalayer.deploy.kit import SITE_KEY, SiteKit
from novalayer.deploy.node_config import node_config
from novalayer.deploy.route import Route
from novalayer.launch.environment import flower_environment, free_port
from novalayer.launch.guardian import guarded, log_lines
from task.common import NovalayerError, log, write_atomically

_NODE_CONFIG = "flwr/node-config.toml"

# What a SuperNode reports only in its output: it exits with 1 whatever went wrong.
# Flower's FLEET_NODE_ACTIVATION_FAILED: the key is unknown, or counts as online already.
_KEY_REFUSED = "[code: 2004]"
_CONNECTED = "SuperNode ID:"
_SIGNED_OFF = "terminated gracefully"  # Also when the server has dropped its key.


def run_supernode(kit: SiteKit, route: Route, local_port: int | None) -> None:
    """Return when the site has been given a policy."""
    config = tomli_w.dumps(node_config(kit, None)).encode()
    write_atomically(kit.state_dir / _NODE_CONFIG, config, mode=0o600)
    online = kit.state_dir / "flwr" / "online"  # Exists while the server may count us as connected.
    refusals = Refusals(kit)
    while True:
        fleet, greeting = reach(kit, route)
        fleet.close()
        if greeting.refuses_key(kit):
            refusals.bear(greeting, may_be_online=False)
            continue
        output = None
        if not _has_policy(kit):
            output = _run_once(kit, route, local_port or free_port(), online)
        if _has_policy(kit):
            return
        if output is None:
            refusals.clear()
            log.warning("The connection to the server has ended. Connecting again.")
            time.sleep(RETRY_SECONDS)
        elif _KEY_REFUSED in output:
            refusals.bear(greeting, may_be_online=online.exists())
        else:
            hint = "" if greeting.about else "\nIt also ends so if its clock is not the server's."
            raise NovalayerError(f"The SuperNode did not start:\n{output.strip()}{hint}")


def _has_policy(kit: SiteKit) -> bool:
    with suppress(NovalayerError):  # Its operator may be halfway through an edit.
        return kit.current_policy() is not None
    return False


def _run_once(kit: SiteKit, route: Route, local_port: int, online: Path) -> str | None:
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
    # gRPC reads these first, so it takes the route that was probed.
    environment |= {"grpc_proxy": route.proxy_url or "", "no_grpc_proxy": ""}
    connected = False
    output = ""
    with guarded(command, env=environment, cwd=home, grace=5) as supernode:
        threading.Thread(target=_end_on_policy, args=(kit, supernode), daemon=True).start()
        for line in log_lines(supernode):
            if connected:
                log.info("%s", line.rstrip())
                if _SIGNED_OFF in line:
                    online.unlink(missing_ok=True)
            elif _CONNECTED in line:
                connected = True
                online.touch()
                log.info("Connected to %s. Waiting for a run.", route)
            else:
                output += line
    return None if connected else output


def _end_on_policy(kit: SiteKit, supernode: subprocess.Popen[bytes]) -> None:
    while supernode.poll() is None and not _has_policy(kit):
        time.sleep(1)
    supernode.terminate()
