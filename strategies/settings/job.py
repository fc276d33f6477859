"""The settings that say what is run and where, as opposed to how it is trained."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator

from strategies.settings.schema import Section, setting


def _device_name(text: str) -> str:
    if not re.fullmatch(r"[a-z]+(:\d+)?", text):
        raise ValueError("not a device")
    return text


class JobSettings(Section):
    algorithm: str = setting("flayer", "The algorithm.", form="fednova, flayer or fedavg")
    model: str = setting("cnn", "The model.", auto="cnn.", form="cnn or resnet18")
    rounds: int = setting(20, "How many rounds to train.", auto="by data set.", ge=1)
    threads: int = setting(1, "Torch threads per client. The weights depend on it.", ge=1, le=256)


class SplitSettings(Section):
    """How one data set becomes the data of many clients. Sites bring their own instead."""

    dataset: str = setting("digits", "The data set.", form="digits, mnist or fashion-mnist")
    data_dir: str = setting(
        "~/.cache/novalayer", "Where a named data set's files are, or go.", form="a folder"
    )
    clients: int = setting(
        20,
        "How many clients share the data.",
        auto="by data set; under plain `flwr run`, the federation's size.",
        ge=1,
    )
    partition: Literal["dirichlet", "iid", "classes"] = setting(
        "dirichlet", "How samples are dealt to clients."
    )
    alpha: float = setting(
        0.1, "The Dirichlet concentration: smaller is more skewed.", gt=0, le=1e6
    )
    classes_per_client: int = setting(2, "How many classes each client holds.", ge=1)
    test_fraction: float = setting(0.25, "The share that each client holds out.", ge=0, lt=1)

    def unused(self) -> dict[str, str]:
        owners = {"alpha": "dirichlet", "classes-per-client": "classes"}
        return {
            name: f"it belongs to partition {owner}, and partition is {self.partition}"
            for name, owner in owners.items()
            if owner != self.partition
        }


class MachineSettings(Section):
    """What a simulation runs on. Sites choose for themselves."""

    device: Annotated[str, AfterValidator(_device_name)] = setting(
        "auto",
        "Where clients train.",
        auto="a GPU when there is one.",
        form="auto or a torch device such as cpu, cuda or cuda:1",
    )
    workers: int | None = setting(
        None, "Clients that train at once.", auto="as many as cores and memory allow.", ge=1, le=256
    )
