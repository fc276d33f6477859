"""An exported model: a plain safetensors file that says how its inputs are prepared."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
import safetensors
from pydantic import BaseModel, PositiveFloat, PositiveInt

from strategies.protocol.wire import signature
from strategies.settings.schema import split_list
from task.common import Tensor, Tensors, derive_rng, write_atomically
from task.common.errors import NovalayerError, RefusalError, SettingsError
from task.common.plugins import is_reference
from task.common.storage import read_safetensors, to_safetensors
from task.data.spec import DataSpec, optional
from task.data.tuning import Tuning
from task.task import Task

if TYPE_CHECKING:
    from task.training.learner import Learner

FORMAT = 1

Rows = tuple[Tensor, Tensor]


class ModelCard(BaseModel):
    format: int = FORMAT
    model: str
    """A built-in model's name. A reference to code is only a reminder, and is never followed."""
    client: str | None = None
    round: int
    lr: PositiveFloat
    batch_size: PositiveInt
    label_column: str | None = None
    spec: DataSpec
    freeze: str = optional("")
    lora_rank: int = optional(0)
    optimizer: Literal["sgd", "adam", "adamw"] = optional("sgd")
    class_weights: str = optional("none")
    reading: str = optional("")
    """The settings that `predict` and `adapt` read files with, as JSON."""

    @property
    def tuning(self) -> Tuning:
        return Tuning(freeze=tuple(split_list(self.freeze)), lora_rank=self.lora_rank)


@dataclass(frozen=True)
class TrainedModel:
    weights: Tensors
    card: ModelCard
    is_whole: bool = True
    """False for the server's side of a run whose clients kept part of the model to themselves."""

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            weights, card = read_safetensors(path)
            if card["format"] > FORMAT:
                raise NovalayerError(f"{path} has format {card['format']}. Upgrade novalayer.")
            return cls(weights, ModelCard.model_validate(card))
        except FileNotFoundError:
            raise NovalayerError(f"There is no {path}.") from None
        except (OSError, safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
            raise NovalayerError(
                f"{path} is damaged, or is not from `novalayer export`."
            ) from error

    def write(self, path: Path) -> None:
        refuse_to_overwrite(path)
        write_atomically(path, to_safetensors(self.weights, self.card.model_dump_json()))

    def learner(
        self, code: str | None, device: str, train: Rows | None = None, test: Rows | None = None
    ) -> "Learner":
        """Rebuild the model. `code` is the user's own word on how, which the file cannot give."""
        from task.models import model_for
        from task.training.devices import choose_device
        from task.training.learner import Learner

        if code is None and is_reference(self.card.model):
            raise SettingsError(
                f"This model was built by your own code ({self.card.model}), and novalayer imports "
                "no code because a file names it. Say where it is: --model FILE.py:FACTORY."
            )
        model = code or self.card.model
        task = Task(
            model_for(model, self.card.spec, self.card.tuning), train or (np.empty(0),) * 2, test
        )
        try:
            learner = Learner(task, choose_device(device), derive_rng(0, "model"))
        except RefusalError as error:
            raise SettingsError(f"{error}.") from None
        if signature(learner.weights()) != signature(self.weights):
            raise SettingsError(f"The weights do not have the names and shapes of {model}.")
        learner.load(self.weights)
        return learner


def refuse_to_overwrite(path: Path) -> None:
    if path.exists():
        raise NovalayerError(f"{path} exists already. Choose another --out.")
