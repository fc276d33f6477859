"""Many small clients: batches, partial sums, and checkpoints of the records that changed."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from novalayer.inference.loading import open_model
from server_app.run import client_records
from server_app.run.checkpoints import Checkpoint, load_checkpoint, save_checkpoint
from server_app.run.directory import RunDirectory
from strategies.algorithms.baselines import FedAvg
from strategies.parts.algorithm import Algorithm
from strategies.parts.client_rules import LocalTraining
from strategies.parts.combiners import Mean
from strategies.protocol.batches import GROUPS, PARTIAL_SUM
from strategies.runtime.state import ClientRecord, Progress, ServerState
from task.common.errors import DamagedFileError
from tests.support.grid import lost
from tests.support.hosted import resume_hosted, run_hosted
from tests.support.jobs import rows_of, run_job, untimed_rows

CLIENTS = 36
JOB = {"model": "linear", "max_samples": 500, "alpha": 5, "eval_every": 0, "eval_clients": 2}
JOB |= {"batch_size": 4, "rounds": 1}


def counting(sums):
    def network(client, request, deliver):
        reply = deliver()
        sums.extend(key for key in reply.content if key.startswith(PARTIAL_SUM))
        return reply

    return network


def assert_like_a_node_each(hosted, out, job):
    apart = run_job(out, CLIENTS, **job)
    for key in ("aggregated", "dropped", "bytes_up", "bytes_down", "train_loss", "server"):
        assert rows_of(hosted.path)[0][key] == rows_of(apart.path)[0][key]
    found = load_file(hosted.model)
    for name, expected in load_file(apart.model).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("algorithm", ["fedavg", "fednova"])
def test_partial_sums_give_the_run_of_a_node_each_and_leave_no_files(algorithm, tmp_path):
    job, sums = JOB | {"algorithm": algorithm, "drop_upload": 0.1}, []
    hosted, grid = run_hosted(
        tmp_path / "hosted", clients=CLIENTS, workers=1, network=counting(sums), **job
    )
    assert sums
    assert len(grid.sent) < CLIENTS / 2
    assert rows_of(hosted.path)[0]["dropped"]
    assert_like_a_node_each(hosted, tmp_path / "apart", job)
    assert not hosted.clients.exists()
    own, shared = open_model(hosted.path, "3"), open_model(hosted.path)
    np.testing.assert_equal(own.weights, shared.weights)


def test_the_bytes_depend_on_neither_workers_nor_scoring_nor_resuming(tmp_path, monkeypatch):
    monkeypatch.setattr(client_records, "_MOST_IN_A_CHECKPOINT", 10)
    job = JOB | {"algorithm": "fednova", "clients": 40, "clients_per_round": 33}
    job |= {"selection": "least-selected"}
    whole, _ = run_hosted(tmp_path / "whole", **job | {"rounds": 3, "workers": 1})
    run_hosted(tmp_path / "parts", **job | {"rounds": 2, "workers": 3, "eval_every": 1})
    parts, _ = resume_hosted(tmp_path / "parts", rounds=3, workers=20)
    assert parts.model.read_bytes() == whole.model.read_bytes()
    assert untimed_rows(parts.path)[-1] == untimed_rows(whole.path)[-1]


def test_the_sums_are_the_same_to_the_last_bit_however_the_workers_share_them(
    tmp_path, monkeypatch
):
    """A model in float32 would hide most differences in the order of the additions."""
    results, result = [], Mean.result
    monkeypatch.setattr(Mean, "result", lambda *a: results.append(result(*a)) or results[-1])
    job = JOB | {"algorithm": "fednova", "clients": 60, "momentum": 0.7, "drop_upload": 0.1}
    sent, bits = [], set()
    for workers in (1, 3, 5, 8):
        sums = []
        run_hosted(tmp_path / str(workers), workers=workers, network=counting(sums), **job)
        bits.add(np.hstack([tensor.ravel() for tensor in results]).tobytes())
        results.clear()
        sent.append(len(sums))
    assert len(bits) == 1
    assert (sent[0], sent[-1]) == (2, 8)


def test_a_run_that_began_without_partial_sums_goes_on_without(tmp_path):
    sums = []
    run_job(tmp_path, CLIENTS, algorithm="fedavg", **JOB)
    resume_hosted(tmp_path, rounds=2, network=counting(sums))
    assert len(rows_of(tmp_path)[1]["aggregated"]) == CLIENTS
    assert not sums


class Faulty(LocalTraining):
    def train(self):
        update = super().train()
        if self.client == "3":
            raise ValueError("it fails")
        first = next(iter(update.tensors))
        return {
            "7": replace(update, tensors=update.tensors | {first: update.tensors[first] * np.nan}),
            "11": replace(update, fit=replace(update.fit, steps=99)),
            "15": replace(update, fit=replace(update.fit, loss=np.inf)),
            "19": replace(update, tensors={first: update.tensors[first]}),
            "23": replace(update, details={"odd": np.nan}),
        }.get(self.client, update)


class WithFaults(FedAvg):
    @classmethod
    def parts(cls, settings):
        return Algorithm(client_rule=Faulty)


def test_a_clients_failure_costs_only_that_client(tmp_path):
    job, sums = JOB | {"algorithm": f"{__name__}:WithFaults"}, []
    hosted, _ = run_hosted(tmp_path / "hosted", clients=CLIENTS, network=counting(sums), **job)
    assert sums
    assert rows_of(hosted.path)[0]["dropped"].keys() == {"3", "7", "11", "15", "19", "23"}
    assert_like_a_node_each(hosted, tmp_path / "apart", job)


class Inspecting(FedAvg):
    def aggregate_train(self, server_round, replies):
        replies = list(replies)
        assert all("values" in reply.content for reply in replies)
        return super().aggregate_train(server_round, replies[:0:-1])


@pytest.mark.parametrize(
    ("choice", "accepted"),
    [
        ({"algorithm": f"{__name__}:Inspecting"}, CLIENTS - 1),
        ({"algorithm": "fedavg", "combine": "median"}, CLIENTS),
        ({"algorithm": "fedavg", "clip_norm": 0.01}, CLIENTS),
    ],
)
def test_what_needs_each_update_gets_it(choice, accepted, tmp_path):
    sums = []
    hosted, _ = run_hosted(tmp_path, clients=CLIENTS, network=counting(sums), **JOB | choice)
    assert not sums
    assert len(rows_of(hosted.path)[0]["aggregated"]) == accepted


def test_a_batch_that_is_lost_drops_its_own_clients(tmp_path):
    fates, batches = iter([lost]), []

    def network(client, request, deliver):
        batches.append(request.content[GROUPS]["sizes"] if GROUPS in request.content else [1])
        return next(fates, lambda _: deliver())(request)

    job = JOB | {"algorithm": "fedavg", "workers": 8}
    hosted, _ = run_hosted(tmp_path, clients=CLIENTS, network=network, **job)
    [row] = rows_of(hosted.path)
    assert 1 < len(row["dropped"]) == sum(batches[0]) < CLIENTS / 4
    assert len(row["dropped"]) + len(row["aggregated"]) == CLIENTS


def test_a_checkpoint_holds_the_records_that_changed_and_names_a_file_with_all(tmp_path):
    records = {str(n): ClientRecord(name=str(n), samples=n, test_samples=1) for n in range(2500)}
    directory, progress = RunDirectory(tmp_path), Progress()
    progress.clients = records
    checkpoint = Checkpoint(ServerState({"w": np.zeros(1)}, progress=progress), {})
    names = set()
    for progress.round in range(9):
        for n in range(200):
            records[str(200 * progress.round + n)].last_loss = progress.round / 7
        save_checkpoint(directory, checkpoint)
        names |= {path.name for path in directory.checkpoints.glob("clients-*")}
    files = sorted(directory.checkpoints.glob("clients-*"))
    assert (len(names), len(files)) == (6, 4)
    for path in files[::2]:
        path.unlink()
    assert load_checkpoint(directory).state.progress.model_dump_json() == progress.model_dump_json()
    for path in files[1::2]:
        path.write_bytes(b"damaged")
    with pytest.raises(DamagedFileError, match="and its copy are missing or damaged"):
        load_checkpoint(directory)
