import pytest

from novalayer.launch.resources import Resources, fit_workers


@pytest.mark.parametrize(
    ("limit", "workers"),
    [
        ({}, 16),
        ({"threads": 4}, 4),
        ({"threads": 64}, 1),
        ({"clients": 3}, 3),
        ({"room_for": 5}, 5),
        ({"gpus": 2}, 8),
    ],
)
def test_workers_fit_the_machine(limit, workers):
    machine = {"cores": 16, "threads": 1, "gpus": 0, "clients": 100, "room_for": 100}
    assert fit_workers(**machine | limit) == workers


@pytest.mark.parametrize(
    ("workers", "gpus", "share"), [(2, 0, 0), (3, 1, 0.333), (5, 2, 0.333), (1, 4, 1)]
)
def test_each_worker_gets_a_share_of_one_gpu(workers, gpus, share):
    federation = Resources("cuda" if gpus else "cpu", workers, gpus).federation(9, 1, own_ray=True)
    assert federation["client-resources-num-gpus"] == share
    assert (federation["init-args-num-cpus"], federation["init-args-num-gpus"]) == (workers, gpus)


def test_a_numbered_gpu_counts_among_the_visible_ones(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert Resources("cuda:1", 1, 1).environment() == {"CUDA_VISIBLE_DEVICES": "6"}
