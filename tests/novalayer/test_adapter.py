"""What the adapter assumes of Flower and Ray, on the real runtime."""

import json
import re
import shutil
import sys

import pytest

from novalayer.launch.environment import new_workspace, ray_environment
from tests.support.processes import Background, alive

pytestmark = pytest.mark.slow

WORKERS = 6

# With one core, Flower by itself would feed five workers. Each message waits for all six.
SCRIPT = """
import json, os, sys, time
from functools import partial
from pathlib import Path
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from novalayer.adapter import lean_ray, runtime

os.cpu_count = os.process_cpu_count = lambda: 1
runtime._IDLE_SECONDS = 600
client, count = ClientApp(), int(sys.argv[1])

@client.query()
def answer(message, context):
    Path(f"busy-{os.getpid()}").touch()
    give_up = time.monotonic() + 30
    while len(list(Path().glob("busy-*"))) < count and time.monotonic() < give_up:
        time.sleep(0.05)
    facts = {"gpu": os.environ["CUDA_VISIBLE_DEVICES"], "busy": len(list(Path().glob("busy-*")))}
    return Message(RecordDict({"facts": ConfigRecord(facts)}), reply_to=message)

def prepare(gpu):
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    Path(f"prepared-{os.getpid()}").touch()

def main(grid):
    flower.wait_for_workers()
    prepared = len(list(Path().glob("prepared-*")))
    [node] = grid.get_node_ids()
    messages = [Message(RecordDict(), node, "query") for _ in range(count)]
    replies = [dict(r.content["facts"]) for r in grid.send_and_receive(messages, timeout=60)]
    print("RESULT", json.dumps({"prepared": prepared, "replies": replies}), flush=True)

lean_ray.start_ray(count + 1)
flower = runtime.Runtime([partial(prepare, f"GPU-{i % 2}") for i in range(count)], {"num_cpus": 1})
flower.run(main, client)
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
