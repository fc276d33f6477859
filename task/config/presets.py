"""The defaults behind `auto` that depend on the data and the model.

They are each paper's setting on its data sets, and what works on small data elsewhere. On a
named data set, each built-in algorithm has tuned learning rates of its own.
"""

import math
import tomllib
from collections.abc import Sequence, Sized
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol

from task.config.round_settings import ADAM_LR

TUNED_RATES_FILE = Path(__file__).with_name("tuned_rates.toml")
ANY = "any"
OWN_DATA = "your own"
VOLUMES, MASKS, LARGE_SCANS = "volumes", "masks", "masks of large volumes"
"""Kinds of a user's own data. `VOLUMES` are those without masks."""
_MOMENTUM, _ADAM = "sgd with momentum", "adam or adamw"
_FEWEST_ROUNDS_TO_DECAY = 10
_MOST_VOXELS = {2: 256**2, 3: 96**3}  # Of a patch, by its number of axes.
# These data sets use CIFAR-10's rates for ResNet-18 and VGG-11, which take hours to tune.
_TUNED_LIKE_CIFAR10 = ("mnist", "fashion-mnist", "cifar100", "tiny-imagenet")
# With these models, an adaptive server's untuned step is about as large as the weights. So it may
# use CIFAR-10's rates on any data that has no tuned rates of its own.
_LOW_SERVER_RATE_MODELS = ("cnn", "resnet18", "vgg11")


class DataForm(Protocol):
    """What the settings need to know of the data, once it is read. A `DataSpec` has it."""

    @property
    def kind(self) -> str:
        """The kind of the inputs, such as `images`."""

    @property
    def objective(self) -> str:
        """What the model learns."""

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one sample, or of one patch."""

    @property
    def columns(self) -> Sized:
        """A table's columns. Other data has none."""


class Preset(NamedTuple):
    """Defaults for the runs that have this data set, model and local optimiser."""

    values: dict[str, object]
    dataset: str = ANY
    model: str = ANY
    optimizer: str = ANY


PRESETS = (
    Preset({"local-epochs": 1, "fraction": 1.0}),
    Preset({"lr": 0.005, "flayer-gain": 20.0}, model="cnn"),  # FLAYER's paper.
    Preset({"lr": 0.1, "flayer-head-layers": 2}, model="resnet18"),
    Preset({"lr": 0.1}, model="fasttext"),
    Preset({"lr": 0.05}, model="mlp"),
    Preset({"lr": 0.01}, model="linear"),
    Preset({"lr": 0.05, "batch-size": 32, "weight-decay": 1e-4}, model="vgg11"),
    Preset({"clients": 10, "rounds": 40}, "digits"),
    Preset({"clients": 10, "rounds": 40}, OWN_DATA),
    Preset({"rounds": 40}, "cifar100"),
    # With a dozen batches per client, the paper's rate would barely move the model.
    Preset({"lr": 0.05, "flayer-gain": 2.0}, "digits", "cnn"),
    Preset({"lr": 0.02, "flayer-gain": 2.0}, OWN_DATA, "cnn"),
    Preset(  # FedNova's paper.
        {"clients": 16, "rounds": 100, "local-epochs": 2, "lr-milestones": (50, 75)}
        | {"test-set": "central", "augment": "crop-flip"},
        "cifar10",
        "vgg11",
    ),
    Preset({"lr": 0.02}, model="vgg11", optimizer=_MOMENTUM),
    # Adam's steps do not shrink with the gradients, so they need no gain.
    Preset({"lr": ADAM_LR, "flayer-gain": 1.0}, optimizer=_ADAM),
    Preset({"optimizer": "adam", "batch-size": 4, "flayer-gain": 1.0}, VOLUMES),
    # Fitting the head would run the whole U-Net over another epoch of patches.
    Preset(
        {"optimizer": "adam", "batch-size": 2, "rounds": 80, "lr": 0.6, "flayer-head-epochs": 0},
        MASKS,
    ),
    Preset({"lr": 0.2}, MASKS, optimizer=_MOMENTUM),
    Preset({"lr": 0.002}, MASKS, optimizer=_ADAM),
    # An epoch takes one patch of each scan, which is little of a large one.
    Preset({"local-epochs": 8}, LARGE_SCANS),
)
"""All that match a run apply, and a later one overrides an earlier one."""


def default_model(dataset: str | None, form: DataForm | None) -> str:
    """Return the model for this `form` of data, or a guess while the data is still unread."""
    if form is None:
        return "fasttext" if dataset == "ag-news" else "cnn"
    if form.objective == "segmentation":
        return "unet"
    return {"images": "cnn", "scans": "cnn", "tokens": "fasttext"}.get(form.kind, "mlp")


def patch_size(typical_shape: Sequence[int]) -> tuple[int, ...]:
    """Return the size of the patches that scans of about this shape are segmented in.

    It is the shape itself, rounded so that a U-Net can halve it, and shortened if it is large.

    >>> patch_size((35, 50, 35)), patch_size((512, 512, 300)), patch_size((320, 320, 5))
    ((32, 48, 32), (96, 96, 96), (320, 320, 5))
    """

    def rounded(side: int) -> int:
        step = 1 if side < 12 else 8 if side < 64 else 16
        return step * round(side / step)

    patch = list(map(rounded, typical_shape))
    while math.prod(patch) > _MOST_VOXELS[len(patch)]:
        patch[patch.index(max(patch))] -= 16
    return tuple(patch)


def presets_for(
    dataset: str | None,
    model: str,
    with_momentum: bool,
    optimizer: str = "sgd",
    form: DataForm | None = None,
) -> dict[str, object]:
    """Return the defaults for a named data set, or with `None` for a user's own data.

    >>> presets_for("digits", "cnn", with_momentum=False)["lr"]
    0.05
    """
    family = _ADAM if optimizer != "sgd" else _MOMENTUM if with_momentum else "sgd"
    values: dict[str, object] = {"model": model}
    for preset in PRESETS:
        if (
            preset.dataset in (ANY, dataset or OWN_DATA, *_kinds_of_scans(form, model))
            and preset.model in (ANY, model)
            and preset.optimizer in (ANY, family)
        ):
            values |= preset.values
    return values


def tuned_rates_of(algorithm: str, dataset: str | None, model: str) -> dict[str, float]:
    """Return the rates that scripts/tune_rates.py chose, or `{}` for an untuned case.

    >>> tuned_rates_of("fedadam", "cifar10", "cnn")
    {'lr': 0.015, 'server-lr': 0.003}
    """

    def chosen_on(data: str) -> dict[str, float]:
        return {
            setting: cases[data][model][algorithm]
            for setting, cases in tuned_rates().items()
            if algorithm in cases.get(data, {}).get(model, {})
        }

    if rates := chosen_on(dataset or OWN_DATA):
        return rates
    borrowed = chosen_on("cifar10")
    is_for_any_data = "server-lr" in borrowed and model in _LOW_SERVER_RATE_MODELS
    return borrowed if dataset in _TUNED_LIKE_CIFAR10 or is_for_any_data else {}


@cache
def tuned_rates() -> dict[str, dict[str, dict[str, dict[str, float]]]]:
    """Return the table of tuned rates, by setting, data set, model and algorithm."""
    return tomllib.loads(TUNED_RATES_FILE.read_text())


def segmentation_schedule(rounds: int) -> dict[str, object]:
    """Return when the rate falls, and how often whole scans are scored, which takes a round's time.

    >>> segmentation_schedule(100)
    {'lr-milestones': (81,), 'eval-every': 10}
    >>> segmentation_schedule(9)
    {'lr-milestones': (), 'eval-every': 2}
    """
    last_fifth = (rounds - rounds // 5 + 1,) if rounds >= _FEWEST_ROUNDS_TO_DECAY else ()
    return {"lr-milestones": last_fifth, "eval-every": min(max(rounds // 4, 1), 10)}


def _kinds_of_scans(form: DataForm | None, model: str) -> tuple[str, ...]:
    if form is None or form.kind != "scans":
        return (MASKS,) if model == "unet" else ()
    if form.objective != "segmentation":
        return (VOLUMES,)
    is_large = math.prod(form.input_shape[1:]) > _MOST_VOXELS[3] / 2
    return (MASKS, LARGE_SCANS) if is_large else (MASKS,)
