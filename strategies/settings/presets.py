"""The values behind `auto`: each paper's setting, and what works on the small default job."""

from strategies.settings.schema import Scalar

_BY_MODEL: dict[str, dict[str, Scalar]] = {
    "cnn": {"lr": 0.005, "flayer-gain": 20.0},
    "resnet18": {"lr": 0.1, "flayer-head-layers": 2},
}

_BY_DATASET: dict[str, dict[str, Scalar]] = {
    "digits": {"clients": 10, "rounds": 40},
}

# A client has a dozen batches of digits, so the paper's rate would barely move the model.
_BY_BOTH: dict[tuple[str, str], dict[str, Scalar]] = {
    ("digits", "cnn"): {"lr": 0.05, "flayer-gain": 2.0},
}


def dataset_presets(dataset: str | None) -> dict[str, Scalar]:
    return _BY_DATASET.get(dataset or "", {})


def training_presets(dataset: str | None, model: str) -> dict[str, Scalar]:
    everywhere: dict[str, Scalar] = {"local-epochs": 1, "fraction": 1.0}
    return everywhere | _BY_MODEL.get(model, {}) | _BY_BOTH.get((dataset or "", model), {})
