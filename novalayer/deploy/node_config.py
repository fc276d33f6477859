"""What a site tells its own ClientApp. None of it goes to the server."""

import hashlib
from typing import Any

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from client_app.checksums import CHECKSUM_KEY
from client_app.policy import SIGNING_KEY, Policy
from novalayer.deploy.certificates import read_credential
from novalayer.deploy.kit import SiteKit

_SETTINGS = {"name", "device", "label_column", "column_names", "encoding", "share_label_counts"}


def node_config(kit: SiteKit, policy: Policy) -> dict[str, Any]:
    config = kit.config.model_dump(by_alias=True, include=_SETTINGS)
    config |= {"data": str(kit.data), "state-dir": str(kit.state_dir)}
    config["columns-file"] = str(kit.file)
    config[CHECKSUM_KEY] = hashlib.sha256(b"checksum" + _key_text(kit)).hexdigest()
    return config | policy.node_config(kit.approved_dir) | {SIGNING_KEY: signing_key(kit).hex()}


def signing_key(kit: SiteKit) -> bytes:
    """Derive the secret that signs for secure sums, so that a site has one key file to guard."""
    return HKDF(SHA256(), 32, salt=None, info=b"novalayer signing key").derive(_key_text(kit))


def _key_text(kit: SiteKit) -> bytes:
    return b"".join(read_credential(kit.key_file).split())  # Whatever its line ends are.
