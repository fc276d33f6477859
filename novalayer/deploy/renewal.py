"""Renews the server's certificate in two steps, so that no site is locked out between them.

The CA's key was discarded, so a new certificate needs a new CA, which the sites must trust first.
"""

import shutil
from pathlib import Path

from novalayer.deploy.certificates import (
    CA_CERTIFICATE,
    SERVER_FILES,
    read_credential,
    write_server_credentials,
)
from novalayer.deploy.kit import ServerKit
from task.common import NovalayerError, write_atomically


def prepare_renewal(kit: ServerKit) -> Path:
    """Return a file for the sites that trusts the old certificate and the new one."""
    bundle = _bundle(kit)
    if not bundle.exists():  # Sites may have it already, so it is never made twice.
        write_server_credentials(_next(kit), kit.config.host)
        both = (read_credential(folder / CA_CERTIFICATE) for folder in (kit.folder, _next(kit)))
        write_atomically(bundle, b"".join(both))
    return bundle


def switch_certificate(kit: ServerKit) -> None:
    if not _bundle(kit).exists():
        raise NovalayerError("No new certificate is waiting. Run this without --switch first.")
    if kit.control.is_listening():
        raise NovalayerError("Stop the server first. Its sites reconnect by themselves.")
    for name in SERVER_FILES:  # Copied, so that the command can be repeated after a kill.
        mode = 0o600 if name.endswith(".key") else 0o666
        write_atomically(kit.folder / name, read_credential(_next(kit) / name), mode=mode)
    shutil.rmtree(_bundle(kit).parent)
    shutil.rmtree(_next(kit))


def trusted_certificates(kit: ServerKit) -> bytes:
    """Return what a new site should trust: during a renewal, both certificates."""
    bundle = _bundle(kit)
    return read_credential(bundle if bundle.exists() else kit.folder / CA_CERTIFICATE)


def _next(kit: ServerKit) -> Path:
    return kit.folder / "next"


def _bundle(kit: ServerKit) -> Path:
    kit.require_tls()
    return kit.folder / "for-sites" / CA_CERTIFICATE
