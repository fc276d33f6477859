"""Gives a client that never took part a model of its own."""

import math
from dataclasses import replace

import numpy as np

from novalayer.trained.model_file import Rows, TrainedModel
from task.common import DataError, NovalayerError, RefusalError, derive_rng, log
from task.data.readers.own import read_one
from task.data.samples import ReadOptions
from task.data.spec import DataSpec
from task.data.splits import own_split
from task.training.learner import Learner
from task.training.plan import Plan


def read_split(
    spec: DataSpec, data: str, options: ReadOptions, seed: int, test_fraction: float
) -> list[Rows]:
    """Return the newcomer's training samples and its held-out ones, as the model takes them."""
    samples = read_one(data, options)
    try:
        inputs, labels = samples.encode(spec), samples.labels.among(spec.classes)
    except RefusalError as error:
        raise DataError(f"Cannot adapt the model to {data}: {error}.") from None
    parts = own_split(samples.is_test, np.arange(len(labels)), "", seed, test_fraction)
    return [(spec.model_inputs(inputs[rows]), labels[rows]) for rows in parts]


def adapt_model(trained: TrainedModel, learner: Learner, plan: Plan, seed: int) -> TrainedModel:
    """Train every layer, and report the held-out accuracy before and after."""

    def accuracy() -> float:
        return 100 * (learner.score(derive_rng(seed, "score")).accuracy or 0.0)

    before = accuracy() if learner.test_samples else None
    fit = learner.fit(plan, derive_rng(seed, "adapt"))
    weights = learner.weights()
    if not math.isfinite(fit.loss) or not all(np.isfinite(t).all() for t in weights.values()):
        raise NovalayerError(
            f"Training diverged at the learning rate {plan.lr:g}. Try a lower --lr."
        )
    log.info("Trained on %d samples for %d epochs.", learner.samples, plan.epochs)
    if before is not None:
        change = f"{before:.1f}% before, {accuracy():.1f}% after"
        log.info("Accuracy on %d held-out samples: %s.", learner.test_samples, change)
    card = trained.card.model_copy(update={"client": "(adapted)"})
    return replace(trained, weights=weights, card=card)
