"""Starts a Ray of our own without the two processes that a simulation has no use for."""

import logging

import ray
from ray._private.node import Node


def start_ray(cores: int) -> None:
    """Flower uses a Ray that is running. Its own start would delay the workers by seconds."""
    # Even with the dashboard off, Ray waits for its head, which only collects usage statistics.
    for unused in ("start_api_server", "start_monitor"):
        assert hasattr(Node, unused)
        setattr(Node, unused, lambda *_, **__: None)
    ray.init(num_cpus=cores, num_gpus=0, include_dashboard=False, logging_level=logging.WARNING)
