"""Runs the model of a user's own task over new data."""

import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from novalayer.trained.model_file import TrainedModel
from novalayer.trained.predict import as_csv
from task.common import DataError, NovalayerError, SettingsError, Tensor, derive_rng
from task.common.plugins import describe_error
from task.common.storage import PARTIAL_SUFFIX, writing
from task.own_task import Client
from task.training.device_model import seeded_torch
from task.training.streams import DatasetStream


def outputs_csv(trained: TrainedModel, source: Path, code: str | None, device: str) -> str:
    """Return the objective's prediction for each sample, by its number."""
    spec, rows = trained.card.spec, []
    for arrays in _outputs(trained, source, code, device):
        is_named = spec.classes or spec.objective in ("regression", "survival")
        if list(arrays) != [""] or arrays[""].ndim > 1 or not is_named:
            raise SettingsError(
                "A CSV needs one row of outputs for each sample, and the task's classes or "
                "objective. Keep the outputs as arrays instead: --out FILE.npz."
            )
        rows.append(arrays[""])
    return as_csv(spec, [str(number) for number in range(len(rows))], np.stack(rows))


def write_outputs(
    trained: TrainedModel, source: Path, code: str | None, device: str, out: Path
) -> None:
    """Write an .npz with each sample's outputs under its number, as they come."""
    partial = out.with_name(f".{out.name}{PARTIAL_SUFFIX}")
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        try:
            with zipfile.ZipFile(partial, "w") as archive:
                for number, arrays in enumerate(_outputs(trained, source, code, device)):
                    for name, array in arrays.items():
                        with archive.open(f"{number}{name}.npy", "w", force_zip64=True) as member:
                            np.save(member, array, allow_pickle=False)
            partial.replace(out)
        finally:
            partial.unlink(missing_ok=True)


def _outputs(
    trained: TrainedModel, source: Path, code: str | None, device: str
) -> Iterator[dict[str, Tensor]]:
    """Yield each sample's outputs: first those of the training `Dataset`, then the test one's."""
    if not source.exists():
        raise DataError(f"There is no {source}.")
    task = trained.own_task(code).for_client(Client(id="new", data=source), test_fraction=None)
    learner = trained.learner(code, device, task)
    if not learner.samples + learner.test_samples:
        raise DataError(f"The task finds no samples in {source}.")
    learner.model.eval()
    try:
        for dataset in filter(None, (task.train, task.test)):
            with seeded_torch(derive_rng(0, "predict"), learner.device), torch.no_grad():
                for _, (_, *inputs) in DatasetStream(learner, dataset, task).in_order(1):
                    yield dict(_leaves("", learner.model(*inputs)))
    except NovalayerError:
        raise
    except Exception as error:  # The user's own code may fail in any way.
        raise DataError(f"The task fails on {source}: {describe_error(error)}") from error


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """Name the tensors of a batch of one by their path, without the batch's dimension."""
    if isinstance(value, torch.Tensor):
        yield name, (value[0] if value.shape[:1] == (1,) else value).cpu().numpy()
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(f"{name}.{key}", item)
