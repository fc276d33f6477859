"""What the server learns of a client when it joins."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from strategies.parts.client_rules import ClientRule
from strategies.protocol.messages import ClientInfo
from strategies.protocol.wire import signature
from strategies.provisional import algorithm_of
from strategies.registry import find_algorithm
from strategies.run_settings import RunSettings
from strategies.settings.training import TrainingSettings
from task.common import NovalayerError, RefusalError, derive_rng
from task.common.plugins import describe_error
from task.data.client_data import ClientData
from task.data.spec import DataSpec
from task.task import Task, for_validation


def as_scored(task: Task, settings: TrainingSettings, client: str) -> Task:
    """Return the task with the samples that this run scores: validation samples, if it has any."""
    if not settings.validation_fraction:
        return task
    rng = derive_rng(settings.seed, "validation", 0, client)
    return for_validation(task, settings.validation_fraction, rng)


def client_info(rule: ClientRule[Any], **known: Any) -> ClientInfo:
    learner = rule.learner
    return ClientInfo(
        **known,
        client=rule.client,
        samples=learner.samples,
        test_samples=learner.test_samples,
        buffers=learner.layout.buffers,
        private=rule.private,
        note=rule.describe(),
        averaged=rule.only_averaged,
    )


def introduce(
    settings: RunSettings, spec: DataSpec, device: str, clients: Iterable[tuple[str, ClientData]]
) -> Iterator[ClientInfo]:
    """Answer for all of a simulation's clients with one model, which spares a message each."""
    from task.models import model_for
    from task.training.device_model import CPU
    from task.training.learner import Learner

    training, model = settings.training, model_for(settings.job.model, spec)
    algorithm = algorithm_of(find_algorithm(settings.job.algorithm), training, at_client=True)
    blank = Task(model, (spec.blank_inputs(1), np.zeros(1, np.int64)))
    learner = Learner(blank, CPU, derive_rng(training.seed, "model"))
    same = {"simulated": True, "federation_size": None, "device": device}
    same |= {"tensors": signature(learner.weights())}
    for client, data in clients:
        train, test = ((spec.model_inputs(x), y) for x, y in (data.train, data.test))
        task = as_scored(Task(model, train, test), training, client)
        counts = tuple(np.bincount(task.train[1], minlength=len(spec.classes)).tolist())
        try:
            rule = algorithm.client_rule(training, learner.for_task(task), client, 0, {}, {})
            yield client_info(rule, **same, name=client, label_counts=counts)
        except Exception as error:  # The user's own rule may fail in any way.
            cause = error if isinstance(error, RefusalError) else describe_error(error)
            raise NovalayerError(f"Client {client} cannot take part: {cause}.") from error
