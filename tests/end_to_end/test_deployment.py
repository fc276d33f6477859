"""A SuperLink and three SuperNodes, over gRPC with TLS and keys."""

import shutil

import psutil
import pytest

from novalayer.deploy.certificates import make_node_key, write_server_credentials
from tests.support.federation import Federation
from tests.support.jobs import rows_of, weights_files
from tests.support.processes import REPOSITORY, environment, novalayer, run


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("federation")) as federation:
        federation.start_all()
        yield federation


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "flayer"},
        pytest.param({"algorithm": "fednova", "server_momentum": 0.5}, marks=pytest.mark.long),
        pytest.param(
            {"algorithm": "fedper", "transfer_precision": "float16"}, marks=pytest.mark.long
        ),
    ],
    ids=["flayer", "fednova", "fedper"],
)
def test_sites_give_the_simulations_model(federation, settings, tmp_path):
    simulated, deployed = tmp_path / "simulated", tmp_path / "deployed"
    novalayer(
        "run", clients=3, rounds=2, local_epochs="1..2", device="cpu", **settings, out=simulated
    )
    output = novalayer("deploy", "submit", federation.kit, simulated / "config.toml", out=deployed)

    assert (
        weights_files(deployed)["model.safetensors"]
        == weights_files(simulated)["model.safetensors"]
    )
    assert rows_of(deployed)[-1]["personal_accuracy"] == rows_of(simulated)[-1]["personal_accuracy"]
    assert "b joined as client 1" in output
    assert "round 2/2" in output
    assert "No client has shared its label counts" in (deployed / "report.html").read_text()


def test_only_the_grpc_port_faces_the_sites(federation):
    ends = {
        connection.laddr
        for process in (*federation.server.tree(), *federation.sites["a"].tree())
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert len(ends) == 3
    assert [end.port for end in ends if end.ip != "127.0.0.1"] == [federation.port]
    assert "a: connected" in novalayer("deploy", "status", federation.kit)


def test_a_wrong_ca_is_refused(federation, tmp_path):
    site = shutil.copytree(federation.folder / "sites/a", tmp_path / "site")
    write_server_credentials(tmp_path / "other", "localhost")
    shutil.copy(tmp_path / "other/ca.crt", site)
    output = novalayer("deploy", "site", site, data=federation.folder / "data/0", expect=1)
    assert "does not match this site's ca.crt" in output


@pytest.mark.slow
def test_an_unregistered_key_and_a_revoked_one_are_refused(federation, tmp_path):
    stranger = shutil.copytree(federation.folder / "sites/a", tmp_path / "site")
    (stranger / "site.key").write_bytes(make_node_key()[0])
    unregistered = federation.start(stranger / "start.sh", "--data", federation.folder / "data/0")

    novalayer("deploy", "add-site", federation.kit, "d")
    added = federation.start(
        federation.folder / "sites/d/start.sh", "--data", federation.folder / "data/0"
    )
    added.wait_for("Connected")
    assert "d: connected" in novalayer("deploy", "status", federation.kit)
    novalayer("deploy", "revoke", federation.kit, "d")

    for site in (unregistered, added):
        assert "Error: The server does not know this site's key" in site.wait(expect=1)
    assert "d:" not in novalayer("deploy", "status", federation.kit)


@pytest.mark.long
def test_plain_flwr_run_works_on_the_federation(federation, tmp_path):
    settings = f'expected-sites="a,b,c" rounds=1 out="{tmp_path}/run"'
    variables = environment(FLWR_HOME=str(federation.kit / "flwr"))
    output = run("flwr", "run", REPOSITORY, "--stream", "-c", settings, env=variables)
    assert [row["aggregated"] for row in rows_of(tmp_path / "run")] == [["0", "1", "2"]], output


@pytest.mark.long
def test_without_keys_a_missing_site_is_named_and_can_join_later(tmp_path):
    with Federation(tmp_path, "ab", insecure=True) as federation:
        federation.start_all("a")
        late = federation.submit(tmp_path / "late", join_timeout=25).wait(expect=1)
        assert "Still missing after 25 s: b." in late

        job = federation.submit(tmp_path / "run", expected_sites="a", rounds=99)
        job.wait_for("a joined")
        federation.start_site("b")
        job.wait_until(
            lambda: ["0", "1"] in [row["aggregated"] for row in rows_of(tmp_path / "run")]
        )
        assert rows_of(tmp_path / "run")[0]["aggregated"] == ["0"]
