"""What the server learns of a client when it joins."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from client_app import frozen
from client_app.nodes.tasks import as_scored, label_counts
from client_app.programs.study_rows import study_rows
from strategies.parts.client_rules import ClientRule
from strategies.programs.program import Program
from strategies.programs.studies.study import Study
from strategies.protocol.messages import ClientInfo
from strategies.protocol.wire import digest, signature
from strategies.registry import find_algorithm_or_program
from strategies.run_settings import RunSettings
from strategies.strategy import algorithm_of
from task.common import NovalayerError, RefusalError, derive_rng
from task.common.plugins import describe_error
from task.data.schema.revisions import REVISION
from task.data.schema.spec import DataSpec
from task.data.sources.client_data import ClientData
from task.task import Task, pooled


def model_client_info(rule: ClientRule[Any], **known: Any) -> ClientInfo:
    """Return a training client's facts, from its rule and from what is `known` already."""
    learner = rule.learner
    return ClientInfo(
        **known,
        client=rule.client,
        samples=learner.samples,
        test_samples=learner.test_samples,
        buffers=learner.layout.buffers,
        private=rule.private,
        frozen=learner.frozen,
        note=rule.describe(),
        blocks=rule.block_names(),
        averaged=rule.only_averaged,
    )


def program_client_info(client: str, data: ClientData, **known: Any) -> ClientInfo:
    """Return the facts of a program's client, which has samples and no model."""
    samples, test_samples = len(data.train[1]), len(data.test[1])
    return ClientInfo(
        **known, client=client, samples=samples, test_samples=test_samples, device="cpu"
    )


def introduce(
    settings: RunSettings,
    spec: DataSpec,
    device: str,
    clients: Iterable[tuple[str, ClientData | Task]],
    frozen_file: Path | None = None,
    revision: int = REVISION,
) -> Iterator[ClientInfo]:
    """Answer the step `join` for all of a simulation's clients, and spare a message each.

    `revision` is the format of the run, whose rules it keeps.
    """
    job, training = settings.job, settings.training
    strategy = find_algorithm_or_program(job.algorithm)
    same: dict[str, Any] = {"simulated": True, "federation_size": None}
    if issubclass(strategy, Program):
        for client, data in clients:
            assert isinstance(data, ClientData)  # The settings refuse a task for a program.
            is_study, fraction = issubclass(strategy, Study), settings.reading.test_fraction
            rows = study_rows(data, training, fraction) if is_study else data
            yield program_client_info(client, rows, **same, name=client)
        return

    from task.models import model_for
    from task.training.devices import CPU
    from task.training.layout import with_format_1_rules
    from task.training.learner import Learner

    algorithm = algorithm_of(strategy, training)
    model = None if job.task else model_for(job.model, spec, job.fine_tuning)

    def task_of(client: str, own: ClientData | Task) -> tuple[str, Task]:
        if isinstance(own, ClientData):
            assert model is not None
            own = Task.of_data(model, own)
        own = with_format_1_rules(own) if revision == 1 else own
        return client, as_scored(own, training, client)

    tasks: Iterable[tuple[str, Task]] = (task_of(*each) for each in clients)
    if strategy.pools_data:
        everyone = dict(tasks)
        ids = training.trainers_among(everyone)
        everyone[ids[0]] = pooled(everyone[ids[0]], [everyone[client] for client in ids])
        tasks = everyone.items()
    learner = None
    same["device"] = device
    for client, task in tasks:
        if learner is None:
            learner = Learner(task, CPU, derive_rng(training.seed, "model"))
            if frozen_file:
                frozen.restore(learner, frozen_file)
            weights = learner.weights()
            same |= {
                "tensors": signature(weights),
                "frozen_digest": digest(weights, learner.frozen),
            }
        try:
            if training.uses_dp:
                from task.training.dp.sgd import check_dp_compatible

                check_dp_compatible(learner.for_task(task))
            rule = algorithm.client_rule(training, learner.for_task(task), client, 0, {}, {})
            yield model_client_info(
                rule, **same, name=client, label_counts=label_counts(task, spec)
            )
        except Exception as error:  # The user's own rule may fail in any way.
            cause = error if isinstance(error, RefusalError) else describe_error(error)
            raise NovalayerError(f"Client {client} cannot take part: {cause}.") from error
