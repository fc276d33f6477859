"""Puts the parts that the settings choose in place of an algorithm's own."""

from dataclasses import replace

from strategies.algorithm import Algorithm
from strategies.parts.encodings import Changes, TopK
from strategies.parts.part import Feature
from strategies.parts.server_steps import Adaptive, Momentum, Plain, ServerStep
from strategies.parts.weighings import BySamples, Equal, EquallyNormalised, Normalised
from strategies.settings.training import TrainingSettings
from task.common import SettingsError
from task.training.optimizers import OPTIMIZERS, Sgd

_WEIGHINGS = (
    {"samples": BySamples, "equal": Equal},
    {"samples": Normalised, "equal": EquallyNormalised},
)


def with_chosen_parts(algorithm: Algorithm, settings: TrainingSettings) -> Algorithm:
    """Raises `SettingsError`, with the reason, if a choice does not fit the algorithm."""
    for swap in (_optimizer, _top_k, _weighing, _server_step):
        algorithm = swap(algorithm, settings)
    return algorithm


def _optimizer(algorithm: Algorithm, settings: TrainingSettings) -> Algorithm:
    name = settings.optimizer
    if name == "sgd":
        return algorithm
    if algorithm.optimizer is not Sgd:
        raise SettingsError(f"optimizer cannot be {name}: this algorithm has one of its own.")
    if Feature.SGD in algorithm.weighing.needs:
        raise SettingsError(
            f"optimizer cannot be {name}: FedNova's a_i is derived for SGD, whose update is a "
            "weighted sum of gradients. Use sgd, with momentum if you like, or another algorithm."
        )
    if Feature.SGD in algorithm.auxiliary.needs:
        raise SettingsError(
            f"optimizer cannot be {name}: this algorithm reads the mean gradient off an update, "
            "which only plain SGD allows. Use sgd, or another algorithm."
        )
    return replace(algorithm, optimizer=OPTIMIZERS[name])


def _top_k(algorithm: Algorithm, settings: TrainingSettings) -> Algorithm:
    share = settings.part_choice("top-k")
    if not share:
        return algorithm
    if algorithm.encodes(Feature.MASKS):
        raise SettingsError(
            "top-k cannot follow masks, which have chosen the entries already. "
            "For FLAYER, add flayer-mask = none."
        )
    changes = [] if algorithm.encodes(Feature.CHANGES) else [Changes()]
    return replace(algorithm, encodings=[*algorithm.encodings, *changes, TopK(share)])


def _weighing(algorithm: Algorithm, settings: TrainingSettings) -> Algorithm:
    name = settings.part_choice("weighting")
    if name is None:
        return algorithm
    for family in _WEIGHINGS:
        if type(algorithm.weighing) in family.values():
            return replace(algorithm, weighing=family[name]())
    raise SettingsError(f"weighting cannot be {name}: this algorithm has a weighing of its own.")


def _server_step(algorithm: Algorithm, settings: TrainingSettings) -> Algorithm:
    kind, lr, momentum = map(
        settings.part_choice, ("server-optimizer", "server-lr", "server-momentum")
    )
    if (kind, lr, momentum) == ("sgd", 1, 0):
        return algorithm
    own = algorithm.server_step
    if type(own) is not Plain and own != Momentum(momentum):
        raise SettingsError(
            "server-optimizer, server-lr and server-momentum cannot be used: this algorithm has a "
            "server step of its own."
        )
    step: ServerStep = Momentum(momentum, lr)
    if kind != "sgd":
        beta2, tau = map(settings.part_choice, ("server-beta2", "server-tau"))
        step = Adaptive(kind, lr, momentum, beta2, tau)
    return replace(algorithm, server_step=step)
