"""How a site shows that it still has the samples that it joined a run with."""

import hashlib
import hmac

import numpy as np

from task.common.storage import checksum
from task.task import Task, is_dataset

CHECKSUM_KEY = "checksum-key"
"""The node config's secret. Without one, a small table could be guessed from its checksum."""


def keyed_checksum(key: bytes, fingerprint: str) -> str:
    """Return KEY-ID:DIGEST. Only checksums with the same id can be compared."""
    digest = hmac.new(key, fingerprint.encode(), "sha256").hexdigest()
    return f"{hashlib.sha256(key).hexdigest()[:8]}:{digest}"


def fingerprint_of(task: Task) -> str:
    """Of a user's task. It is empty for a `Dataset`, whose samples may differ at each reading."""
    import torch

    parts = [part for part in (task.train, task.test) if part is not None]
    if any(map(is_dataset, parts)):
        return ""
    arrays = {}
    for number, values in enumerate(values for part in parts for values in part):
        if isinstance(values, torch.Tensor):  # As bytes, since NumPy lacks some of its dtypes.
            arrays[str(number)] = values.detach().cpu().flatten().view(torch.uint8).numpy()
        elif isinstance(values, np.ndarray) and not values.dtype.hasobject:
            arrays[str(number)] = values
        else:
            return ""
    return checksum(arrays, {})
