"""Adds approved code to a site's policy, and keeps the rest of `site.toml` as it was written."""

import hashlib
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tomlkit

from client_app.approved_code import copy_path, file_entry
from novalayer.deploy.kit import SiteKit
from novalayer.deploy.wording import typed
from novalayer.launch.display import one_line
from strategies.registry import ALGORITHMS
from strategies.settings.paths import BUILT_IN_MODELS
from task.common import SettingsError, write_atomically
from task.common.plugins import PRETRAINED_PREFIXES, is_pretrained

POLICY_TABLE = """
# No run can change the policy. An edit applies from the next message.
[policy]
approved = []  # `novalayer deploy approve` adds to this.
fewest-samples = 5  # Behind any figure or category that leaves.
share-histograms = false  # For the report's plots. A bin may hold a single sample.
# allowed-columns = ["age", "diagnosis"]  # With the label. Without this line, every column.
# max-memory-gb = 8
# max-disk-gb = 50
# max-minutes = 60  # For one message.
# require-secure-sum = true  # `novalayer deploy roster` pins the other sites for it.
# dp-budget = 8  # Requires DP, and limits the ε of all runs together.
"""

_DOTTED = r"[^\W\d]\w*(\.[^\W\d]\w*)*"


@dataclass(frozen=True)
class Approval:
    entry: str
    """As it stands in the policy."""
    given: str
    source: bytes | None = None
    """A file's content."""

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source or b"").hexdigest()


def without_policy(kit: SiteKit) -> str:
    return (
        "This site has no policy, so the server can run any code on it. To end that, run: "
        + typed("novalayer", "deploy", "approve", kit.folder)
    )


def approve(kit: SiteKit, names: Sequence[str]) -> list[Approval]:
    """Approve all of `names` or none. A site that has no policy gets one. Nothing is run."""
    approvals = list(map(_approval, names))
    with editing_policy(kit) as policy:
        listed = policy.setdefault("approved", [])
        for approval in approvals:
            if approval.source is not None:
                write_atomically(copy_path(kit.approved_dir, approval.digest), approval.source)
            if approval.entry not in listed:
                comment = None if approval.source is None else one_line(Path(approval.given).name)
                listed.add_line(approval.entry, comment=comment)
                listed.multiline(True)
    return approvals


@contextmanager
def editing_policy(kit: SiteKit) -> Iterator[Any]:
    text = kit.file.read_text(encoding="utf-8-sig")
    document = tomlkit.parse(text if kit.config.policy else text.rstrip("\n") + "\n" + POLICY_TABLE)
    yield document["policy"]
    mode = stat.S_IMODE(kit.file.stat().st_mode)
    write_atomically(kit.file, tomlkit.dumps(document).encode(), mode=mode)


def _approval(given: str) -> Approval:
    file = re.fullmatch(rf"(?s)(.+\.py)(?::({_DOTTED}))?", given)
    if file:
        path = Path(file[1]).expanduser()
        if not path.is_file():
            raise SettingsError(f"There is no file {path}.")
        source = path.read_bytes()
        return Approval(file_entry(hashlib.sha256(source).hexdigest(), file[2]), given, source)
    if given.startswith(PRETRAINED_PREFIXES):
        return Approval(given, given)
    if is_pretrained(given):  # A run names a folder by its whole path, which may be the server's.
        folder = Path(given).expanduser()
        return Approval(str(folder if folder.is_absolute() else folder.resolve()), given)
    if given in (*BUILT_IN_MODELS, *ALGORITHMS):
        raise SettingsError(f"{given} is built in, and needs no approval.")
    if not re.fullmatch(rf"{_DOTTED}(:{_DOTTED})?", given):
        raise SettingsError(
            f"Approve FILE.py, FILE.py:NAME, MODULE, MODULE:NAME, timm:NAME, hf:NAME or the path "
            f"of a pretrained model's folder; got {given!r}."
        )
    package = re.split("[.:]", given)[0]
    if find_spec(package) is None:
        raise SettingsError(f"There is no module {package} here. Install it first.")
    return Approval(given, given)
