"""Approvals, the audit log, old runs, logs, units and the queue of jobs."""

import hashlib
import json
import logging
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Error, Message, RecordDict

from client_app.store import GLOBAL, PERSONAL
from novalayer import NovalayerError
from novalayer.adapter.envelope import local_message
from novalayer.deploy import logs, turns
from novalayer.deploy.audit import AuditLog, read_audit
from novalayer.deploy.kit import ServerKit, SiteKit
from novalayer.trained.export import open_model
from server_app.run.directory import RunDirectory
from strategies.protocol import wire
from strategies.protocol.messages import Instruction, Report, Stamp
from task.common import log
from tests.support.federation import enrol
from tests.support.hospitals import settings_for
from tests.support.processes import needs, run, wait_until
from tests.support.sites import Sites
from tests.support.toys import same_bytes


@pytest.fixture
def sites(tmp_path):
    return Sites(tmp_path)


def test_approve_keeps_the_operators_text_and_runs_nothing(cli, sites):
    file = Path('odd "name"\n#.py')
    file.write_text("raise SystemExit")
    before = Path("a/site.toml").read_text()
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    names = (file, f"{file}:net", "json:loads", "hf:someone/model")
    assert digest in cli("deploy", "approve", "a", *names)
    after = Path("a/site.toml").read_text()
    cli("deploy", "approve", "a", *names)
    assert Path("a/site.toml").read_text() == after
    lost = set(before.splitlines()) - set(after.splitlines())
    assert [line.split()[0] for line in lost] == ["approved"]
    expected = [f"sha256:{digest}", f"sha256:{digest}:net", *names[2:]]
    assert cli("deploy", "approve", "a").splitlines() == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing.py", "There is no file missing.py"),
        ("cnn", "is built in"),
        ("not_installed.models:net", "There is no module not_installed"),
        ("two words", "Approve FILE.py"),
    ],
)
def test_a_wrong_name_approves_nothing(cli, sites, name, message):
    assert message in cli("deploy", "approve", "a", "json", name, expect=2)
    assert SiteKit.open(Path("a")).config.policy.approved == ()


@pytest.mark.parametrize(
    "line", ["fewest-samples = 2", "max-memory = 1", "max-minutes = 0", 'allowed-columns = "age"']
)
def test_a_mistake_in_the_policy_is_named(cli, sites, line):
    sites.rule("fewest-samples = 5", line)
    assert f"site.toml: policy.{line.split()[0]}" in cli("deploy", "site", "a", expect=2)


def exchange(round, lr=0.1, refusal=None):
    stamp = Stamp(run="1" * 16, attempt=1, nonce="n", round=round)
    asked = Instruction(stamp=stamp, algorithm="fedavg", settings={"lr": lr})
    message = local_message(RecordDict({wire.HEADER: wire.pack_header(asked)}), "train")
    content = RecordDict({wire.HEADER: wire.pack_header(Report(stamp=stamp, client="a"))})
    content[wire.VALUES] = wire.pack_model({"w": np.full(1000, round, np.float32)})
    return message, Message(Error(100, refusal) if refusal else content, reply_to=message), None


def test_the_audit_log_bears_a_kill_and_repeats_nothing(cli, sites):
    state = Path("a/state")
    first = AuditLog(state)
    for round, lr in ((1, 0.1), (2, 0.1), (3, 0.5)):
        first.record(*exchange(round, lr))
        if round < 3:
            first.confirm()
    [file] = state.glob("audit/*")
    assert file.read_text().count('"lr"') == 2
    with file.open("a") as torn:
        torn.write('{"time": "20')
    AuditLog(state).record(*exchange(4, refusal="no \x1b[2J\nway"))

    entries = list(read_audit(state))
    assert [entry.settings["lr"] for entry in entries] == [0.1, 0.1, 0.5, 0.1]
    assert [entry.delivered for entry in entries] == [True, True, False, False]
    assert entries[1].tensors == {"values/w": "float32[1000]"}
    assert len({entry.sha256 for entry in entries}) == 4
    text = cli("deploy", "audit", "a")
    assert "line 6 is damaged" in text
    assert "round 3: sent its update, in no secure sum (1 tensors, 4.1 kB" in text
    assert r"REFUSED: no \x1b[2J\nway" in text
    assert "In all: 8,256 bytes of updates" in text
    assert "Another 4,128 bytes may have left" in text
    lines = cli("deploy", "audit", "a", "--json").splitlines()
    assert [json.loads(line)["round"] for line in lines if line[0] == "{"] == [1, 2, 3, 4]
    assert "Did you mean 1111" in cli("deploy", "audit", "a", "--run", "1" * 15, expect=2)


def test_an_audit_log_that_cannot_be_written_is_an_error(tmp_path):
    (tmp_path / "audit").touch()
    with pytest.raises(NovalayerError, match="Cannot write"):
        AuditLog(tmp_path).record(*exchange(1))


def test_clean_removes_only_what_it_is_asked_to(cli, sites):
    state = Path("a/state")
    old, new = (sites.run(**settings_for("classes")).info().id for _ in range(2))
    AuditLog(state).record(*exchange(1))
    for path in (state / old).rglob("*"):
        os.utime(path, (0, 0))
    files, model = set(state.rglob("*")), open_model(state / old, "a")
    assert "Nothing was removed" in cli("deploy", "clean", "a")
    assert "holds no run audit" in cli("deploy", "clean", "a", "--run", "audit", expect=2)
    assert set(state.rglob("*")) == files

    assert "Its final models stay" in cli("deploy", "clean", "a", "--older-than", 30)
    assert {path.name for path in (state / old / "a").iterdir()} == {GLOBAL, PERSONAL}
    assert all(old in path.parts for path in files - set(state.rglob("*")))
    assert same_bytes(open_model(state / old, "a").weights, model.weights)
    cli("deploy", "clean", "a", "--run", old, "--models")
    assert {path.name for path in state.iterdir()} == {new, "audit", "keys"}


def test_clean_spares_the_run_that_a_running_site_may_be_in(cli, sites, monkeypatch):
    run_id = sites.run(**settings_for("classes")).info().id
    monkeypatch.setattr("novalayer.deploy.cleaning.is_running", lambda kit: True)
    assert f"Kept {run_id}" in cli("deploy", "clean", "a", "--older-than", 0, "--models")
    assert list(Path("a/state", run_id).glob("a/state-*"))


def test_a_log_stays_bounded_and_ends_with_the_error(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(logs, "MOST_BYTES", 1000)
    caplog.set_level(logging.INFO)

    def work():
        with logs.logging_to(tmp_path / "site.log"):
            for number in range(500):
                log.info("Line %d,\nforged.", number)
            raise NovalayerError("The end.")

    with pytest.raises(NovalayerError):
        work()
    sizes = [path.stat().st_size for path in tmp_path.iterdir()]
    assert (len(sizes), max(sizes) <= 1000) == (1 + logs.OLDER_FILES, True)
    last = (tmp_path / "site.log.1").read_text() + (tmp_path / "site.log").read_text()
    assert [line[25:] for line in last.splitlines()[-2:]] == [
        r"INFO Line 499,\nforged.",
        "ERROR The end.",
    ]


def test_systemd_reads_the_units_with_an_odd_folder_as_it_is_spelled(cli, tmp_path):
    needs(shutil.which("systemd-analyze"), "systemd-analyze")
    folder = 'a "b" $HOME %h \\n;'
    cli("deploy", "init", folder, "--server", "localhost")
    enrol(Path(folder, "server"), "a", Path(folder, "sites/a"))
    for role, place in (("server", "server"), ("site", "sites/a")):
        unit = tmp_path / f"novalayer-{role}.service"
        unit.write_text(cli("deploy", "unit", f"{folder}/{place}", "--user", "fl"))
        assert run("systemd-analyze", "verify", "--recursive-errors=no", unit) == ""
        spelled = f'"{tmp_path}/a \\"b\\" $$HOME %%h \\\\n;/{place}"'
        assert f" deploy {role} {spelled}\n" in unit.read_text()
    assert "user must be" in cli("deploy", "unit", folder, "--user", "a\nb", expect=2)
    cli("deploy", "init", "two\nlines", "--server", "localhost")
    assert "Rename the folder" in cli("deploy", "unit", "two\nlines/server", expect=2)


def test_jobs_take_turns_in_order_and_wait_for_a_run_whose_submit_has_ended(sites, monkeypatch):
    monkeypatch.setattr(turns, "_POLL_SECONDS", 0.01)
    kit, order = ServerKit.open(sites.folder / "server"), []
    first, *later = (RunDirectory.create(sites.folder / f"job{n}", {}) for n in range(4))

    def job(directory):
        with turns.turn(kit, directory):
            order.append(directory)

    threads = [threading.Thread(target=job, args=(directory,)) for directory in later]
    with first.locked("server"):
        with turns.turn(kit, first):
            for count, thread in enumerate(threads, 1):
                thread.start()
                wait_until(lambda count=count: len(turns.waiting_jobs(kit)) == count)
        threads[0].join(0.2)
        assert (order, turns.waiting_jobs(kit)) == ([], [directory.path for directory in later])
    for thread in threads:
        thread.join()
    assert (order, turns.waiting_jobs(kit)) == (later, [])
