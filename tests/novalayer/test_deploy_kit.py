import pytest
from flwr.supercore.error.base import ApiErrorCode

from novalayer.deploy.site import _KEY_REFUSED


def files(folder):
    return {str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_file()}


def test_each_folder_holds_only_its_own_secret(cli, tmp_path):
    cli("deploy", "init", "fed", "--server", "10.0.0.5", "--sites", "a,b")
    cli("deploy", "add-site", "fed/server", "c")
    secrets = {n: p for n, p in files(tmp_path / "fed").items() if b"PRIVATE" in p.read_bytes()}
    assert secrets.keys() == {"server/server.key", *(f"sites/{name}/site.key" for name in "abc")}
    assert {path.stat().st_mode & 0o777 for path in secrets.values()} == {0o600}
    assert len({path.read_bytes() for path in secrets.values()}) == 4
    assert files(tmp_path / "fed/sites/c").keys() == {"site.toml", "site.key", "ca.crt", "start.sh"}

    cli("deploy", "revoke", "fed/server", "b")
    assert files(tmp_path / "fed/server/keys").keys() == {"a.pub", "c.pub"}


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("init fed --server h --sites c", 1, "not an empty folder"),
        ("init new --server http://h --sites a", 2, "HOST or HOST:PORT"),
        ("init new --server h --sites a,A", 2, "already is a site"),
        ("init new --server h --sites ../a", 2, "A site's name"),
        ("add-site fed/server north", 2, "already is a site"),
        ("revoke fed/server nort", 2, "Did you mean north?"),
        ("status fed", 1, "not the server's folder"),
        ("submit fed/server", 1, "not running"),
        ("submit fed/server --expected-sites west", 2, "no site west"),
        ("submit fed/server --lr 0", 2, "lr must be"),
        ("site fed/sites/north --data nowhere", 1, "nowhere"),
        ("server fed/server --insecure", 2, "has TLS and keys"),
    ],
)
def test_mistakes_get_their_cause_and_change_nothing(cli, arguments, code, message, tmp_path):
    cli("deploy", "init", "fed", "--server", "localhost", "--sites", "north")
    before = {name: path.read_bytes() for name, path in files(tmp_path).items()}
    assert message in cli("deploy", *arguments.split(), expect=code)
    assert {name: path.read_bytes() for name, path in files(tmp_path).items()} == before


def test_running_without_tls_takes_a_flag(cli):
    cli("deploy", "init", "fed", "--server", "localhost", "--sites", "a", "--insecure")
    assert "Add --insecure" in cli("deploy", "server", "fed/server", expect=2)
    assert "Add --insecure" in cli("deploy", "site", "fed/sites/a", expect=2)


def test_a_refused_key_is_known_by_flowers_code():
    output = f"Exit Code: 305\n[code: {ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED}] Any words."
    assert _KEY_REFUSED in output
