"""Turns the `device` setting into a torch device that exists."""

import torch

from task.common import RefusalError


def choose_device(name: str) -> torch.device:
    """Return the device called `name`; `auto` is a CUDA GPU where there is one."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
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
    return device
