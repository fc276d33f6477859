"""Gives TLS, keys and a policy to folders that were made without them. Their state stays."""

from pathlib import Path

from novalayer.deploy.certificates import make_node_key, read_credential, write_server_credentials
from novalayer.deploy.enrolment import Invitation, Request, invite, write_credentials
from novalayer.deploy.kit import REQUEST, SITE_KEY, ServerKit, SiteKit, write_start_script
from novalayer.deploy.policy_file import editing_site_file, policy_table
from novalayer.deploy.site_data import own_columns
from novalayer.deploy.stored_runs import stored_runs
from novalayer.launch.control import Control
from task.common import NovalayerError, SettingsError


def upgrade_server(kit: ServerKit) -> dict[str, Path]:
    """Give a server without TLS a certificate. Return an invitation for each of its sites."""
    if not kit.config.insecure:
        raise NovalayerError(f"{kit.folder} has TLS and keys already, and needs no upgrade.")
    if Control(kit.folder / "flwr", kit.config.control_port).is_listening():
        raise NovalayerError("Stop the server first.")
    write_server_credentials(kit.folder, kit.config.host)
    write_start_script(kit.folder, "server")
    # Its sites have no keys here, so each is a site again once it has been admitted.
    upgraded = ServerKit(kit.folder, kit.config.model_copy(update={"insecure": False, "sites": []}))
    paths = {name: kit.folder / "invitations" / f"{name}.invitation" for name in kit.config.sites}
    for name, path in paths.items():
        path.unlink(missing_ok=True)  # From an attempt that was cut short.
        invite(upgraded, name, path)
    upgraded.config.save(kit.folder / "server.toml")  # Last, so that a kill undoes nothing.
    return paths


def upgrade_site(kit: SiteKit, invitation: Invitation | None) -> Request | None:
    """Give a site a policy if it has none. With an invitation, return its request to be admitted.

    Its stored runs began without secure sums or a list of columns. So that they can be resumed,
    a site that has any gets a policy that demands neither.
    """
    config, table = kit.config, ""
    if config.insecure and not invitation:
        kit.require_policy()  # It says where the invitation comes from.
    if config.policy and not invitation:
        raise NovalayerError(f"{kit.folder} has a policy already, and needs no upgrade.")
    if config.policy is None:
        is_new = not stored_runs(kit.state_dir)
        table = policy_table(own_columns(kit) if is_new else None, requires_sum=is_new)
    request = None
    if invitation:
        request = write_credentials(kit.folder, invitation, _own_key(kit, invitation))
    write_start_script(kit.folder, "site")
    with editing_site_file(kit, appended=table) as document:
        document.pop("insecure", None)
        if invitation:
            document.update(host=invitation.host, port=invitation.port)
    return request


def _own_key(kit: SiteKit, invitation: Invitation) -> bytes:
    """Return a private key that has been on no other machine."""
    if invitation.name != kit.config.name:
        raise SettingsError(
            f"That invitation is for {invitation.name}, and this site is {kit.config.name}."
        )
    if not kit.config.insecure and (kit.folder / REQUEST).exists():
        raise SettingsError("This site has made its own key already. Leave out the invitation.")
    # Without TLS a site made one up. The checksums of its runs' data and its signatures use it.
    made_here = kit.state_dir / "flwr" / SITE_KEY
    is_usable = kit.config.insecure and made_here.exists()
    return read_credential(made_here) if is_usable else make_node_key()[0]
