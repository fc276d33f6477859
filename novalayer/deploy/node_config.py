"""What a site tells its own ClientApp. None of it goes to the server."""

import hashlib
from typing import Any

from client_app.checksums import CHECKSUM_KEY
from client_app.policy import Policy
from novalayer.deploy.certificates import read_credential
from novalayer.deploy.connection import key_file
from novalayer.deploy.kit import SiteKit

_SETTINGS = {"name", "device", "label_column", "column_names", "share_label_counts"}


def node_config(kit: SiteKit, policy: Policy | None) -> dict[str, Any]:
    config = kit.config.model_dump(by_alias=True, include=_SETTINGS)
    config |= {"data": str(kit.data), "state-dir": str(kit.state_dir)}
    config["columns-file"] = str(kit.file)
    secret = b"".join(read_credential(key_file(kit)).split())  # Whatever its line ends are.
    config[CHECKSUM_KEY] = hashlib.sha256(b"checksum" + secret).hexdigest()
    return config | (policy.node_config(kit.approved_dir) if policy else {})
