"""Settles how a run's samples become its model's inputs."""

from collections.abc import Mapping

import numpy as np

from strategies.run_settings import RunSettings
from task.common import SettingsError, derive_rng
from task.common.plugins import is_pretrained, is_reference
from task.data.agreement import Summary, agree
from task.data.checks import check_against
from task.data.disclosure import summary_of
from task.data.samples import REVISION
from task.data.spec import DataSpec


def settle(
    summaries: Mapping[str, Summary],
    settings: RunSettings,
    *,
    chose_model: bool,
    revision: int = REVISION,
) -> DataSpec:
    """Return the encoding that fits every holder's data, and the model."""
    model, reading = settings.job.model if chose_model else None, settings.reading
    positive = reading.positive_class or None
    spec = agree(
        summaries,
        model=model,
        image_size=reading.image_size,
        positive_class=positive,
        may_lack_columns=reading.absent_columns == "missing",
    )
    if any(summary.kind != "prepared" for summary in summaries.values()) and not spec.name:
        spec = spec.model_copy(update={"revision": revision})
    wanted = reading.options().objective
    if wanted not in (None, spec.objective):
        raise SettingsError(f"objective is {wanted}, but this data is for {spec.objective}.")
    if model and is_pretrained(model):
        from task.models import spec_for

        return spec_for(model, spec, reading.image_size)
    shapes = {summary.id_shape for summary in summaries.values()}
    if model and is_reference(model) and len(shapes) == 1 and all(shapes):
        as_ids = spec.model_copy(update={"kind": "ids", "input_shape": shapes.pop(), "columns": ()})
        if _takes_ids(model, as_ids):
            return as_ids
    return spec


def declared_encoding(
    settings: RunSettings, *, chose_model: bool, revision: int = REVISION
) -> DataSpec:
    """Return the encoding that fits `public-data`, so that no client's data has a part in it."""
    from task.data.readers.own import read_one  # Its libraries are slow to import.

    path, options = settings.job.public_data, settings.reading.options()
    options = options.model_copy(update={"revision": revision})
    samples = read_one(path, options)
    rows = np.arange(len(samples.labels.codes))
    summary = summary_of(samples, rows, rows[:0], options)
    spec = settle({path: summary}, settings, chose_model=chose_model, revision=revision)
    if revision > 1:  # A code for a missing value would distort every client's scale.
        check_against(spec, {path: summary}, options)
    return spec


def _takes_ids(model: str, spec: DataSpec) -> bool:
    from task.models import model_for
    from task.training.device_model import seeded_torch
    from task.training.trial import takes_ids

    with seeded_torch(derive_rng(0, "trial")):
        return takes_ids(model_for(model, spec), spec.input_shape)
