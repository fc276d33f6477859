"""Gives a client that never took part a model of its own."""

import math
from dataclasses import replace

import numpy as np

from novalayer.trained.model_file import TrainedModel
from task.common.errors import DataError, NovalayerError, RefusalError
from task.common.log import log
from task.common.seeds import derive_rng
from task.data.readers.own import read_one
from task.data.samples import ReadOptions
from task.data.splits import own_split
from task.training.plan import Plan


def adapt_model(
    trained: TrainedModel,
    data: str,
    options: ReadOptions,
    *,
    epochs: int,
    lr: float | None,
    test_fraction: float,
    seed: int,
    code: str | None,
    device: str,
) -> TrainedModel:
    """Train every layer on `data`, and report the held-out accuracy before and after."""
    card, samples = trained.card, read_one(data, options)
    try:
        inputs, labels = samples.encode(card.spec), samples.labels.among(card.spec.classes)
    except RefusalError as error:
        raise DataError(f"Cannot adapt the model to {data}: {error}.") from None
    parts = own_split(samples.is_test, np.arange(len(labels)), "", seed, test_fraction)
    train, test = ((card.spec.model_inputs(inputs[rows]), labels[rows]) for rows in parts)
    learner = trained.learner(code, device, train, test)

    def accuracy() -> float:
        return 100 * (learner.score(derive_rng(seed, "score")).accuracy or 0.0)

    before = accuracy() if learner.test_samples else None
    plan = Plan(lr=lr or card.lr, batch_size=card.batch_size, epochs=epochs)
    fit = learner.fit(plan, derive_rng(seed, "adapt"))
    weights = learner.weights()
    if not math.isfinite(fit.loss) or not all(np.isfinite(t).all() for t in weights.values()):
        raise NovalayerError(
            f"Training diverged at the learning rate {plan.lr:g}. Try a lower --lr."
        )
    log.info("Trained on %d samples for %d epochs.", learner.samples, epochs)
    if before is not None:
        log.info(
            "Accuracy on %d held-out samples: %.1f%% before, %.1f%% after.",
            learner.test_samples,
            before,
            accuracy(),
        )
    return replace(trained, weights=weights, card=card.model_copy(update={"client": "(adapted)"}))
