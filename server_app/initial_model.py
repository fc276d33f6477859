"""Builds a run's starting weights, and finds a model's faults before any client meets them."""

from pathlib import Path

import numpy as np

from strategies.provisional import algorithm_of
from strategies.registry import find_algorithm
from strategies.run_settings import RunSettings
from task.common import Tensors, derive_rng, list_few, log
from task.common.errors import NovalayerError, RefusalError, SettingsError
from task.common.plugins import describe_error
from task.data.spec import DataSpec
from task.task import Task
from task.training.layout import Layout

_TRIAL_ROWS = 3


def initial_model(settings: RunSettings, spec: DataSpec) -> Tensors:
    from task.models import model_for
    from task.training.device_model import CPU
    from task.training.learner import Learner

    job = settings.job
    if job.augment != "none" and spec.kind != "images":
        raise SettingsError(f"augment is for images, and the data is {spec.kind}.")
    blank = spec.blank_inputs(_TRIAL_ROWS), np.zeros(_TRIAL_ROWS, np.int64)
    task = Task(model_for(job.model, spec), blank, blank)
    algorithm = algorithm_of(find_algorithm(job.algorithm), settings.training, at_client=True)
    try:
        learner = Learner(task, CPU, derive_rng(settings.training.seed, "model"))
        if job.init_weights:
            learner.load(_read_weights(Path(job.init_weights), learner.weights(), learner.layout))
        weights = learner.weights()
        shape, wanted = learner.outputs(blank[0]).shape, (_TRIAL_ROWS, len(spec.classes))
        if shape != wanted:
            output = f"its output for {_TRIAL_ROWS} samples"
            raise RefusalError(f"{output} has the shape {shape}, not {wanted}")
        algorithm.client_rule(settings.training, learner, "", 0, {}, {}).describe()
    except RefusalError as error:
        raise SettingsError(f"Cannot train {job.model}: {error}.") from None
    except NovalayerError:
        raise
    except Exception as error:  # The user's own code may fail in any way.
        raise SettingsError(
            f"{job.model} fails as factory({spec.input_shape}, {len(spec.classes)}) or on a batch "
            f"of such samples: {describe_error(error)}"
        ) from error
    return weights


def _read_weights(path: Path, model: Tensors, layout: Layout) -> Tensors:
    """Return the file's tensors. Only the last layer may differ, as it does for other classes."""
    import safetensors.torch
    import torch

    try:
        stored = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise SettingsError(
            f"init-weights must be a safetensors file, and {path} cannot be read as one: {error}. "
            "safetensors.torch.save_model(model, FILE) writes one."
        ) from None
    found = {n: (t.float() if t.dtype == torch.bfloat16 else t).numpy() for n, t in stored.items()}
    unknown = [name for name in found if name not in model]
    if unknown:
        raise SettingsError(f"{path} has tensors that the model lacks: {list_few(unknown)}.")
    faulty = [name for name, tensor in found.items() if not np.isfinite(tensor).all()]
    if faulty:
        raise SettingsError(f"{path} has tensors that are not finite: {list_few(faulty)}.")

    fitting = {name: tensor for name, tensor in found.items() if tensor.shape == model[name].shape}
    loaded = {layout.positions.get(name, name) for name in fitting}  # Tied tensors count once.
    lacking = [name for name in model if layout.positions.get(name, name) not in loaded]
    lacking = [name for name in lacking if not name.endswith("num_batches_tracked")]
    listed = list_few(lacking)
    if not fitting or not set(lacking) <= set(layout.head(1)):
        raise SettingsError(f"{path} lacks these tensors, or has them in other shapes: {listed}.")
    if lacking:
        log.warning("%s has no %s of this model's shape, so those start afresh.", path, listed)
    return fitting
