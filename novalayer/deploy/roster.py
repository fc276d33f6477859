"""The signing keys by which sites know each other in a secure sum, whatever the server says."""

import re
from collections.abc import Sequence
from pathlib import Path

from client_app.signing_keys import KEYS_FOLDER, KeyStore
from novalayer.deploy.kit import SiteKit
from novalayer.deploy.node_config import signing_key
from novalayer.deploy.policy_file import editing_policy
from strategies.secure.session import signer_of
from task.common import SettingsError, list_few

_PREFIX = "novalayer-signer:"
_LINE = re.compile(rf"{_PREFIX}([\w.-]+):([0-9a-f]{{64}})(?![0-9a-f])", re.ASCII)
_LONGEST_FILE = 1 << 20


def own_line(kit: SiteKit) -> str:
    return f"{_PREFIX}{kit.config.name}:{signer_of(signing_key(kit)).hex()}"


def pin(kit: SiteKit, given: Sequence[str]) -> list[str]:
    """Add all the lines, or none. Each of `given` is a line, or a file with some in it."""
    roster = dict(kit.require_policy().roster)
    own = own_line(kit)
    found = [entry for each in given for entry in _read(each) if entry[0] != own]
    for _, name, key in found:
        if name == kit.config.name:
            raise SettingsError(f"A line gives this site, {name}, a key that is not its own.")
        if roster.setdefault(name, key) != key:
            raise SettingsError(
                f"{name} has two different keys. Ask it which is right, and delete its old line "
                f"in {kit.file} if there is one."
            )
    with editing_policy(kit) as policy:
        policy.setdefault("roster", {}).update(roster)
    return sorted(roster)


def key_store(kit: SiteKit) -> KeyStore:
    return KeyStore(kit.state_dir / KEYS_FOLDER / kit.config.name)


def forget(kit: SiteKit, name: str) -> None:
    """Drop a site's key, from the roster and from those that were pinned on first sight."""
    roster, store = kit.require_policy().roster, key_store(kit)
    if name not in roster and name not in store.pinned():
        known = list_few(sorted({*roster, *store.pinned()})) or "nobody"
        raise SettingsError(f"This site has no key of {name}. It has those of {known}.")
    store.forget(name)
    if name in roster:
        with editing_policy(kit) as policy:
            del policy["roster"][name]


def _read(given: str) -> list[tuple[str, str, str]]:
    text = given
    if _PREFIX not in given:
        if not Path(given).is_file():
            raise SettingsError(f"There is no file {given}, and it is not a site's line either.")
        with Path(given).open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_LONGEST_FILE)
    entries = [(match[0], match[1], match[2]) for match in _LINE.finditer(text)]
    if not entries or len(entries) != text.count(_PREFIX):
        raise SettingsError(
            f"{given} has no whole line, or a broken one. A site prints its own with "
            "`novalayer deploy roster SITE-DIR`."
        )
    return entries
