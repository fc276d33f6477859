"""Turns the `device` setting into a torch device that exists and works."""

from contextlib import suppress
from functools import cache

import torch

from task.common import RefusalError, log

# These pass, and are the machine's failure. The real work is left to meet and report them.
_PASSING = ("out of memory", "busy or unavailable")


def choose_device(name: str) -> torch.device:
    """Return the device called `name`; `auto` is a CUDA GPU where there is one that works."""
    if name == "auto":
        return _best_device()
    try:
        device = torch.device(name)
    except RuntimeError:
        raise RefusalError(
            f"device {name!r} is not auto or a torch device such as cpu, cuda or cuda:1"
        ) from None
    if device.type == "cpu":
        return device
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator else 0
    if accelerator is None or accelerator.type != device.type or (device.index or 0) >= count:
        found = f"{count} of type {accelerator.type}" if accelerator else "no GPU"
        raise RefusalError(f"device {name!r} is not available: torch finds {found}")
    if device.type != "cuda":
        return device
    faults = _faults() if device.index is None else [_fault(device.index)]
    if all(faults):
        raise RefusalError(f"device {name!r} cannot be used: {faults[0]}")
    return _best_device() if device.index is None else device


@cache
def _best_device() -> torch.device:
    """A simulation spreads `cuda` over all the GPUs, so that is the answer only if all work."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    faults = _faults()
    if not any(faults):
        return torch.device("cuda")
    device = torch.device("cpu") if all(faults) else torch.device("cuda", faults.index(""))
    log.warning("Using %s, because %s.", device, next(filter(None, faults)))
    return device


def _faults() -> list[str]:
    """Try only the first GPU of each kind, since a trial takes time and holds memory on it."""
    kinds: list[object] = list(range(torch.cuda.device_count()))
    with suppress(Exception):  # If CUDA cannot start, the trial says why.
        kinds = [torch.cuda.get_device_capability(index) for index in range(len(kinds))]
    return [_fault(kinds.index(kind)) for kind in kinds]


@cache
def _fault(index: int) -> str:
    """Say why this GPU cannot compute, if so. Torch lists even those it has no kernels for."""
    try:
        torch.ones(1, device=f"cuda:{index}").add(1).item()
    except Exception as error:  # A failure to start CUDA is not always a RuntimeError.
        cause = str(error).strip().partition("\n")[0]
        if "no kernel image" in cause:
            cause += "; install a build of torch that supports this GPU"
        if not any(words in cause for words in _PASSING):
            return f"torch {torch.__version__} cannot compute on cuda:{index} ({cause})"
    return ""
