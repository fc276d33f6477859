"""The values behind `auto`: each paper's setting, and what works on small data."""

from strategies.settings.rounds import ADAM_LR
from strategies.settings.schema import Scalar
from task.data.spec import DataSpec

_ANY = "*"
_SMALL_DATA: dict[str, Scalar] = {"clients": 10, "rounds": 40}

# By data set and model. Later entries win, and `None` stands for a user's own data.
_PRESETS: dict[tuple[str | None, str], dict[str, Scalar]] = {
    (_ANY, _ANY): {"local-epochs": 1, "fraction": 1.0},
    (_ANY, "cnn"): {"lr": 0.005, "flayer-gain": 20.0},
    (_ANY, "resnet18"): {"lr": 0.1, "flayer-head-layers": 2},
    (_ANY, "fasttext"): {"lr": 0.1},
    (_ANY, "mlp"): {"lr": 0.05},
    (_ANY, "linear"): {"lr": 0.01},
    (_ANY, "vgg11"): {"lr": 0.05, "batch-size": 32, "weight-decay": 1e-4},
    ("digits", _ANY): _SMALL_DATA,
    (None, _ANY): _SMALL_DATA,
    ("cifar100", _ANY): {"rounds": 40},
    # With a dozen batches per client, the paper's rate would barely move the model.
    ("digits", "cnn"): {"lr": 0.05, "flayer-gain": 2.0},
    (None, "cnn"): {"lr": 0.02, "flayer-gain": 2.0},
    ("cifar10", "vgg11"): {"clients": 16, "rounds": 100, "local-epochs": 2}
    | {"lr-milestones": "50,75", "test-set": "central", "augment": "crop-flip"},
}


def default_model(dataset: str | None, spec: DataSpec | None) -> str:
    if spec is None:
        return "fasttext" if dataset == "ag-news" else "cnn"
    return {"images": "cnn", "tokens": "fasttext"}.get(spec.kind, "mlp")


def presets_for(
    dataset: str | None, model: str, with_momentum: bool, optimizer: str = "sgd"
) -> dict[str, Scalar]:
    presets: dict[str, Scalar] = {"model": model}
    for (for_data, for_model), values in _PRESETS.items():
        if for_data in (_ANY, dataset) and for_model in (_ANY, model):
            presets |= values
    if optimizer != "sgd":  # Adam's steps do not shrink with the gradients, so they need no gain.
        return presets | {"lr": ADAM_LR, "flayer-gain": 1.0}
    return presets | ({"lr": 0.02} if model == "vgg11" and with_momentum else {})
