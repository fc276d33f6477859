"""The values behind `auto`: each paper's setting, and what works on small data."""

from strategies.settings.schema import Scalar
from task.data.spec import DataSpec

Presets = dict[str, Scalar]

_ALWAYS: Presets = {"local-epochs": 1, "fraction": 1.0}
_SMALL_DATA: Presets = {"clients": 10, "rounds": 40}

_BY_MODEL: dict[str, Presets] = {
    "cnn": {"lr": 0.005, "flayer-gain": 20.0},
    "resnet18": {"lr": 0.1, "flayer-head-layers": 2},
    "fasttext": {"lr": 0.1},
    "mlp": {"lr": 0.05},
    "vgg11": {"lr": 0.05, "batch-size": 32, "weight-decay": 1e-4},
}

# `None` stands for a user's own data.
_BY_DATASET: dict[str | None, Presets] = {
    "digits": _SMALL_DATA,
    None: _SMALL_DATA,
    "cifar100": {"rounds": 40},
}

_BY_BOTH: dict[tuple[str | None, str], Presets] = {
    # With a dozen batches per client, the paper's rate would barely move the model.
    ("digits", "cnn"): {"lr": 0.05, "flayer-gain": 2.0},
    (None, "cnn"): {"lr": 0.02, "flayer-gain": 2.0},
    ("cifar10", "vgg11"): {
        "clients": 16,
        "rounds": 100,
        "local-epochs": 2,
        "lr-milestones": "50,75",
        "test-set": "central",
        "augment": "crop-flip",
    },
}


def default_model(dataset: str | None, spec: DataSpec | None) -> str:
    if spec is None:
        return "fasttext" if dataset == "ag-news" else "cnn"
    return {"images": "cnn", "tokens": "fasttext"}.get(spec.kind, "mlp")


def presets_for(dataset: str | None, model: str, *, with_momentum: bool) -> Presets:
    layers = (_BY_MODEL.get(model), _BY_DATASET.get(dataset), _BY_BOTH.get((dataset, model)))
    presets = _ALWAYS | {name: value for layer in layers for name, value in (layer or {}).items()}
    return presets | {"model": model} | ({"lr": 0.02} if model == "vgg11" and with_momentum else {})
