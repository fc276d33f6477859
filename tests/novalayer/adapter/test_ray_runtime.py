"""What the adapter assumes of Flower and Ray, on the real runtime."""

import json
import re
import shutil
import sys

import pytest

from novalayer.processes.environment import new_workspace, ray_environment
from tests.support.processes import Background, alive

pytestmark = pytest.mark.slow

WORKERS = 6

# With one core, Flower by itself would feed five workers. Each message waits for all six.
SCRIPT = """
import json, os, sys, time
from functools import partial
from pathlib import Path
import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from novalayer.adapter import ray_runtime, ray_startup

os.cpu_count = os.process_cpu_count = lambda: 1
ray_runtime._IDLE_SECONDS = 600
client, count = ClientApp(), int(sys.argv[1])

@client.query()
def answer(message, context):
    Path(f"busy-{os.getpid()}").touch()
    give_up = time.monotonic() + 30
    while len(list(Path().glob("busy-*"))) < count and time.monotonic() < give_up:
        time.sleep(0.05)
    facts = {"gpu": os.environ["CUDA_VISIBLE_DEVICES"], "busy": len(list(Path().glob("busy-*")))}
    facts["sum"] = sum(int(r["0"].numpy().sum()) for r in message.content.array_records.values())
    facts["is_lean"] = "flwr.simulation" not in sys.modules
    return Message(RecordDict({"facts": ConfigRecord(facts)}), reply_to=message)

def prepare(gpu):
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    Path(f"prepared-{os.getpid()}").touch()

def main(grid):
    flower.wait_for_workers(count, 200)
    prepared = len(list(Path().glob("prepared-*")))
    [node] = grid.get_node_ids()
    messages = [Message(RecordDict(), node, "query") for _ in range(count)]
    replies = [dict(r.content["facts"]) for r in grid.send_and_receive(messages, timeout=60)]
    one, two = (ArrayRecord([np.full(1 << 18, n)]) for n in (1, 2))  # These go through the store.
    small = ArrayRecord([np.array([5 << 18])])
    sums = []
    sent = [{"a": one}, {"a": one}, {}, {"a": two}, {"a": two, "b": one}, {"a": small}, {"a": one}]
    for records in sent * 2:
        [reply] = grid.send_and_receive([Message(RecordDict(records), node, "query")], timeout=60)
        sums.append(reply.content["facts"]["sum"] >> 18)
    found = {"prepared": prepared, "sums": sums, "replies": replies}
    print("RESULT", json.dumps(found), flush=True)

ray_startup.start_ray(count + 1, Path("meanwhile").touch)
assert Path("meanwhile").exists()
flower = ray_runtime.WorkerPool(
    [partial(prepare, f"GPU-{i % 2}") for i in range(count)], {"num_cpus": 1}
)
ray_runtime.run_on_one_node(main, client, flower)
"""


@pytest.fixture(scope="module")
def result():
    folder = new_workspace()
    command = [sys.executable, "-c", SCRIPT, WORKERS]
    with Background(
        folder / "log", *command, env=ray_environment(folder, None), cwd=folder
    ) as host:
        host.wait_for("RESULT")
        found = json.loads(host.output().partition("RESULT")[2].splitlines()[0])
        found["processes"] = str([process.cmdline() for process in alive(host.tree())][1:])
    shutil.rmtree(folder)
    return found


def test_there_is_one_worker_for_each_preparation_and_the_wait_covers_them(result):
    assert result["prepared"] == WORKERS


def test_a_push_wakes_the_dispatcher(result):
    assert len(result["replies"]) == WORKERS


def test_one_nodes_messages_keep_every_worker_busy_whatever_the_launchers_cores(result):
    assert {reply["busy"] for reply in result["replies"]} == {WORKERS}


def test_ray_leaves_a_worker_the_gpu_that_it_took(result):
    assert sorted(reply["gpu"] for reply in result["replies"]) == ["GPU-0"] * 3 + ["GPU-1"] * 3


def test_ray_runs_without_its_dashboard_and_its_autoscaler(result):
    assert "raylet" in result["processes"]
    assert not re.search(r"/(dashboard|monitor)\.py", result["processes"])


def test_each_message_gets_its_own_tensors_though_a_broadcast_is_stored_once(result):
    assert result["sums"] == [1, 1, 0, 2, 3, 5, 1] * 2


def test_a_worker_does_not_import_flowers_runtime(result):
    assert all(reply["is_lean"] for reply in result["replies"])
